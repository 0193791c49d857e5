// The pages of a job and of its trials, on the head.

const [, jobName, trialName] = location.pathname.match(/jobs\/([^/]+)(?:\/trials\/([^/]+))?$/);
const KINDS = { attached: "attached driver", exec: "trialyard exec", sweep: "submitted", script: "submitted script" };
let job = null,
  hasSweep = false,
  api = `api/jobs/${jobName}`;

const showNotice = (...children) => show(byId("notice"), ...children);
// The manager's silence is said at the top of the page already.
function showRefusal(error) {
  if (error instanceof Refusal) showNotice(error.message);
  else if (!(error instanceof Silence)) throw error;
}

function drawJob(found) {
  const isFirst = !job || job.rights.own !== found.rights.own || job.rights.results !== found.rights.results;
  // What was shown to someone whose sign-in has ended must not stay.
  if (job && isFirst) return location.reload();
  [job, api] = [found, `api/jobs/${found.id}`];
  document.title = [trialName, job.name, "trialyard"].filter(Boolean).join(" · ");
  fill(byId("trail"), " / ", link(jobHref(job.id), job.id), trialName && [note(` ${job.name}`)]);
  if (!trialName) fill(byId("job"), jobHeading(), jobFacts(), job.kind === "script" && sweepsOfScript());
  drawSizes(job, trialName);
  if (!isFirst) return;
  showNotice();
  if (trialName) followTrial();
  else followSweep();
}

function jobHeading() {
  const isPaused = job.state === "paused",
    mayAct = job.rights.own && ["running", "waiting", "paused"].includes(job.state);
  const tools =
    mayAct &&
    html(
      "span",
      "tools",
      job.can_pause && button("change", isPaused ? "resume" : "pause", {}, isPaused ? "Resume" : "Pause"),
      html(
        "form",
        { id: "priority", method: "dialog" },
        html("label", "", "Priority ", html("input", { type: "number", required: true, value: job.priority })),
        " ",
        html("button", "", "Set"),
      ),
      button("cancel", "", { class: "danger" }, "Cancel job"),
    );
  return html("header", "", html("h1", "", job.name), stateOf(job), tools);
}

function jobFacts() {
  const fact = (name, ...value) =>
    value.flat().some(Boolean) && html("div", { "data-key": name }, html("dt", "", name), html("dd", "", ...value));
  return html(
    "section",
    "",
    html(
      "dl",
      "facts",
      fact("Trials", progressOf(job)),
      fact(job.ended ? "Best" : "Best so far", !hasSweep && scoreOf(job)),
      fact("Holds", job.holds),
      fact("Owner", job.user),
      fact("Queue", job.queue),
      fact("Priority", String(job.priority), job.adaptive && note(" adaptive")),
      fact("Kind", job.script ? "sweep of a submitted script" : KINDS[job.kind]),
      fact("Begun by", job.script && link(jobHref(job.script), job.script)),
      fact("Submitted", job.submitted && dateAndTime(job.submitted)),
      fact(
        "Ended",
        job.ended && dateAndTime(job.ended),
        job.ended && job.submitted && note(` after ${duration(job.ended - job.submitted)}`),
      ),
      fact("Folder", job.kind === "attached" && !job.script && job.path && note(job.path)),
    ),
    job.reason && html("pre", "why", job.reason),
  );
}

const sweepsOfScript = () =>
  html(
    "section",
    "",
    heading(
      "Sweeps",
      note(
        !job.sweeps.length
          ? "It has begun none."
          : job.sweeps_left_out && `Left out: the first ${count(job.sweeps_left_out)}.`,
      ),
    ),
    job.sweeps.length && html("div", "scrolls", html("table", "jobs", jobTable(job.sweeps))),
  );

const notForYou = () =>
  showNotice(`Only ${job.user ? `${job.user} and admins see` : "admins see"} this job's trials. `, signInButton());

function followSweep() {
  if (job.has_experiment || job.kind === "script") {
    if (job.rights.own) followLog(byId("job-log"), `${api}/log`);
    else show(byId("job-log"), signInFirst("Log"));
  }
  if (!job.has_experiment) return;
  if (!job.rights.results) return notForYou();
  const page = new SweepPage({
    trial: (number) => ask(`${api}/trials/${number}`),
    curves: (numbers) => ask(`${api}/curves?trials=${numbers}`),
    trialHref: (number) => `${jobHref(job.id)}/trials/${trialId(number)}`,
  });
  view.onChange = () => page.redraw().catch(showRefusal);
  repeat(2, async () => {
    try {
      const changes = await ask(`${api}/sweep?since=${page.sweep?.version ?? ""}`);
      showNotice();
      hasSweep = true; // Its best trial is then shown in full, and is fresher than the manager's figure.
      page.take(changes).catch(showRefusal);
      return changes.unread > 0;
    } catch (error) {
      showRefusal(error);
    }
  });
}

function followTrial() {
  if (!job.has_experiment) return showNotice("This job has no trials of its own.");
  if (!job.rights.results) return notForYou();
  const path = `${api}/trials/${trialName}`;
  let trial,
    curves,
    isFirst = true;
  view.onChange = () => {
    const mayStop = job.rights.own && !job.ended && ["running", "pending"].includes(trial?.status);
    if (trial) drawTrial(trial, curves, job.now, mayStop && button("stop", "", { class: "danger" }, "Stop trial"));
  };
  repeat(1, async () => {
    try {
      trial = await ask(path);
      showNotice();
      view.onChange();
      if (isFirst && job.rights.own) {
        followLog(byId("trial-log"), `${path}/log`);
        followFiles(byId("files"), path);
      } else if (isFirst) show(byId("trial-log"), signInFirst("Log and files"));
      isFirst = false;
      curves = (await ask(`${api}/curves?fine&trials=${trial.number}`))[trial.number];
      view.onChange();
      return curves.unread > 0;
    } catch (error) {
      showRefusal(error);
    }
  });
}

async function change(path, body = {}) {
  fill(byId("outcome"), "Working…");
  const outcome = await ask(`${api}/${path}`, body).then(
    ({ note: said }) => said || "Done.",
    (error) => html("span", "failed", problemOf(error)),
  );
  fill(byId("outcome"), outcome);
  refresh();
}

function confirmed(question, label, path) {
  const dialog = byId("confirm");
  fill(byId("question"), question);
  fill(byId("confirmed"), label);
  dialog.returnValue = "";
  dialog.onclose = () => dialog.returnValue && change(path);
  dialog.showModal();
}

actions.change = (path) => change(path);
actions.cancel = () =>
  confirmed(`Cancel ${job.name} (${job.id})? Its trials are killed. What it has stored stays.`, "Cancel job", "cancel");
actions.stop = () =>
  confirmed(
    `Stop ${trialName} of ${job.name}? It will not run again, and the rest go on.`,
    "Stop trial",
    `trials/${trialName}/stop`,
  );
byId("job").addEventListener("submit", (event) => {
  event.preventDefault();
  change("priority", { priority: event.target.elements[0].valueAsNumber });
});

view.changed();
showSession();
const refresh = follow(() => api, drawJob, showNotice);
