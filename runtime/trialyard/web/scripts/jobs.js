// A table of jobs, and the parts of a row that a job's own page shows too.

function stateOf({ state, done, failed }) {
  if (state !== "finished" || !failed) return html("span", state, state);
  return failed === done
    ? html("span", "failed", "all trials failed")
    : html("span", "stopped", "finished, with failures");
}

function progressOf({ id, number, total, done, failed, running }) {
  if (!total) return [];
  const bar = gauge(
    [
      [colourOf(number), done - failed],
      ["var(--alarm)", failed],
      [`${colourOf(number)}55`, running],
    ],
    total,
  );
  return [
    bar,
    `${count(done)} / ${count(total)}`,
    running && note(` · ${count(running)} running`),
    failed &&
      note(" · ", html("a", { class: "failed", href: `${jobHref(id)}#status=failed` }, `${count(failed)} failed`)),
  ];
}

const scoreOf = ({ score, metric, best_is_unfinished: isUnfinished, state }) =>
  score === null
    ? []
    : [
        rounded(score),
        note(` ${metric}`),
        isUnfinished && html("small", "stopped", state === "running" ? " · still running" : " · not finished"),
      ];

// The best value over time. It has no axes, so it is one path and not a chart.
function sparkline({ best, number, ended }, now) {
  const values = best.map(([, value]) => value),
    low = Math.min(...values),
    high = Math.max(...values);
  const start = best[0][0],
    end = Math.max(ended ?? now, start + 1);
  const x = (time) => (1 + (68 * (time - start)) / (end - start)).toFixed(1);
  const y = (value) => (high > low ? 20 - (18 * (value / 2 - low / 2)) / (high / 2 - low / 2) : 11).toFixed(1);
  const d = `M1 ${y(values[0])}${best.map(([time, value]) => `H${x(time)}V${y(value)}`).join("")}H69`;
  return svg(
    "svg",
    { width: 70, height: 22 },
    svg("title", {}, `from ${rounded(values[0])} at ${clock(start)}`),
    svg("path", { d, fill: "none", stroke: colourOf(number), "stroke-width": 1.5 }),
  );
}

// The causes are folded away for a job that runs, unless the reader has said otherwise.
function reasonFor({ state, reason }) {
  const [first, ...causes] = reason.split("\n");
  return causes.length
    ? html(
        "details",
        { open: state === "waiting" },
        html("summary", "", first),
        causes.map((cause) => html("p", "", cause)),
      )
    : first;
}

// With `now` it is the table of what runs. Without, it has room for neither priorities nor what a job holds.
function jobTable(jobs, now) {
  const columns = now
    ? ["Job", "State", "Owner", "Queue", "Priority", "Holds", "Trials", "Best so far"]
    : ["Job", "State", "Owner", "Ended", "Trials", "Best"];
  return tableOf(
    columns,
    jobs.flatMap((job) => {
      const cells = {
        Job: html(
          "td",
          "name",
          swatch(colourOf(job.number)),
          link(jobHref(job.id), html("b", "", job.name), " ", note(job.id)),
        ),
        State: html("td", "", stateOf(job)),
        Owner: html("td", "", job.user),
        Queue: html("td", "", job.queue),
        Priority: html("td", { "data-label": "priority" }, String(job.priority), job.adaptive && note(" adaptive")),
        Holds: html("td", "holds", job.holds),
        Ended: html("td", "", job.ended && dateAndTime(job.ended)),
        Trials: html("td", "trials", progressOf(job)),
      };
      const best = html("td", "best", job.best?.length && sparkline(job, now), scoreOf(job));
      return [
        html(
          "tr",
          { class: "job", "data-key": job.id },
          columns.map((name) => cells[name] ?? best),
        ),
        job.reason &&
          html(
            "tr",
            { class: "reason", "data-key": `${job.id} reason` },
            html("td", { colspan: columns.length }, reasonFor(job)),
          ),
      ];
    }),
  );
}
