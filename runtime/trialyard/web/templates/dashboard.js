// Asks the manager for its state once a second, while the tab is in view.

const BY_NAME = new Intl.Collator("en", { numeric: true });
let state = null;

function draw() {
  if (!state) return;
  const living = state.nodes.filter((node) => node.state !== "dead").length;
  const { running = 0, waiting = 0 } = state.job_states;
  byId("summary").textContent = `${plural(living, "node")} · ${plural(running, "job")} running · ${count(waiting)} waiting`;
  for (const part of [drawTotals, drawNodes, drawJobs, drawTimeline, drawQueues]) part(state);
}

function showLink(problem) {
  document.body.classList.toggle("stale", Boolean(problem));
  byId("link").className = problem ? "failed" : "running";
  byId("link").textContent = problem || "● live";
}

async function fetchState() {
  try {
    const answer = await fetch("state", { signal: AbortSignal.timeout(15000) });
    if (answer.status === 401) return "The cluster's token has changed. Open the link that trialyard start printed.";
    state = await answer.json();
    state.nodes.sort((a, b) => BY_NAME.compare(a.name, b.name));
    return "";
  } catch {
    return `The manager does not answer. ${state ? `This is how things stood at ${clock(state.now)}.` : ""}`;
  }
}

async function follow() {
  if (!document.hidden || !state) {
    const before = state?.now;
    showLink(await fetchState());
    if (state?.now !== before) draw();
  }
  setTimeout(follow, 1000);
}

// The cookie has taken over, so the key need not stay in the address bar.
history.replaceState(null, "", location.pathname);
for (const id of ["filter", "only-idle"]) byId(id).addEventListener("input", draw);
addEventListener("resize", draw);
follow();
