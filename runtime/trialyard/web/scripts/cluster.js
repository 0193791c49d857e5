// The cluster's page.

let state = null;

function draw() {
  const living = state.nodes.filter((node) => node.state !== "dead").length;
  const { running = 0, waiting = 0, paused = 0 } = state.job_states,
    { jobs, jobs_left_out: leftOut, now } = state;
  fill(
    byId("summary"),
    `${plural(living, "node")} · ${plural(running, "job")} running · ${count(waiting)} waiting`,
    paused && ` · ${count(paused)} paused`,
  );
  fill(byId("jobs"), jobs.length && jobTable(jobs, now));
  fill(
    byId("jobs-left-out"),
    leftOut
      ? `Left out: ${plural(leftOut, "job")}. Those that have ended are under “Past jobs”, and trialyard jobs lists the rest.`
      : !jobs.length && "None now. A call of ty.run or trialyard run appears here.",
  );
  for (const part of [drawTotals, drawNodes, drawLeases, drawQueues]) part(state);
}

view.onChange = () => {
  if (state) drawNodes(state);
  askForPastJobs();
  askForUsage();
};

view.changed();
showSession();
follow(
  () => "state",
  (found) => {
    const lastToEnd = (each) => each?.jobs.find((job) => job.ended)?.ended;
    if (lastToEnd(found) !== lastToEnd(state)) askForPastJobs();
    state = found;
    state.nodes.sort((a, b) => BY_NAME.compare(a.name, b.name));
    draw();
  },
);
