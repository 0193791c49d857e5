// Leases over time, and the trials that were interrupted.

const TIMELINE_JOBS = 12,
  TIMELINE_SECONDS = 3600,
  INTERRUPTION_LINES = 50;
const ENDINGS = {
  preempted: (by) => `was preempted${by && ` by ${by}`}`,
  killed: (by) => `was killed${by && ` for ${by}`}, since its grace period ran out`,
  resized: (by) => `was resized${by && ` by ${by}`}`,
  idle: (by) => `was killed${by && ` for ${by}`}, since its GPUs were idle`,
  "timed out": () => "was killed at its queue's max_trial_time",
  "node lost": () => "was lost with its node",
  "out of memory": () => "was killed for memory",
  "gpu lost": () => "lost its GPU",
};
const whatHappened = ({ node, ending, by }) => ` on ${node} ${ENDINGS[ending](by)}`;

function interruptionLine(each) {
  const subject = each.trial
    ? link(`${jobHref(`job-${each.job}`)}/trials/${each.trial}`, each.trial)
    : `lease ${each.lease}`;
  return html(
    "div",
    { "data-key": each.lease },
    html("span", "muted", `${clock(each.time)} `),
    `${each.name}: `,
    subject,
    whatHappened(each),
  );
}

function drawLeases({ jobs, interruptions, now }) {
  const recent = jobs.filter(
    ({ leases }) => leases.length && (leases.at(-1)[1] || leases.at(-1)[0] > now - TIMELINE_SECONDS),
  );
  const shown = recent.slice(0, TIMELINE_JOBS).sort((a, b) => a.number - b.number);
  const start = Math.max(now - TIMELINE_SECONDS, Math.min(now - 30, ...shown.map((job) => job.leases[0][0] - 2)));
  // Each job has a lane of height 1, the first job's on top, and fills most of it when it holds the most.
  const floorOf = (job) => shown.length - 1 - shown.indexOf(job),
    mostOf = (job) => Math.max(1, ...job.leases.map(([, held]) => held));
  const lane = (job) => ({
    type: "line",
    step: "end",
    id: job.id,
    color: colourOf(job.number),
    showSymbol: false,
    silent: true,
    lineStyle: { width: 0 },
    areaStyle: { origin: floorOf(job), opacity: 0.85 },
    data: [...job.leases, [now, job.leases.at(-1)[1]]].map(([time, held]) => [
      1000 * time,
      floorOf(job) + (0.7 * held) / mostOf(job),
    ]),
  });
  const marks = shown.flatMap((job) =>
    interruptions
      .filter((each) => each.job === job.number)
      .map((each) => ({ value: [1000 * each.time, floorOf(job) + 0.85], each })),
  );
  const labels = (label, more) =>
    axis("value", {
      min: 0,
      max: Math.max(1, shown.length),
      splitLine: { show: false },
      axisLabel: {
        customValues: shown.map((job) => floorOf(job) + 0.35),
        formatter: (value) => label(shown[shown.length - 1 - Math.floor(value)]),
        ...more,
      },
    });
  byId("timeline").hidden = !shown.length;
  byId("timeline").style.height = `${56 + 34 * shown.length}px`;
  drawChart(byId("timeline"), now, () => ({
    xAxis: axis("time", {
      min: 1000 * start,
      max: 1000 * now,
      splitNumber: 4,
      splitLine: { show: true, lineStyle: { color: theme.line } },
    }),
    yAxis: [
      labels((job) => job.name, { color: theme.text, width: 110, overflow: "truncate" }),
      labels((job) => `max ${count(mostOf(job))}`),
    ],
    tooltip: tooltip(({ data: { each } }) => [
      `${each.name}: ${each.trial || `lease ${each.lease}`}${whatHappened(each)}`,
    ]),
    series: [
      ...shown.map(lane),
      {
        type: "scatter",
        id: "interruptions",
        data: marks,
        symbol: "triangle",
        symbolRotate: 180,
        color: theme.alarm,
        z: 5,
      },
    ],
  }));
  fill(
    byId("timeline-note"),
    !shown.length
      ? "No lease in the last hour."
      : [
          html("span", "failed", "▼"),
          sentences(
            " A trial was interrupted.",
            recent.length > shown.length && `Left out: ${plural(recent.length - shown.length, "job")}.`,
          ),
        ],
  );
  const earlier = interruptions.length - INTERRUPTION_LINES;
  fill(
    byId("interruptions"),
    interruptions.slice(-INTERRUPTION_LINES).reverse().map(interruptionLine),
    earlier > 0 && note("Earlier ones are in the head's manager.log."),
  );
}
