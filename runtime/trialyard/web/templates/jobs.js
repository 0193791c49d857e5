// The jobs, the timeline and the queues.

const TIMELINE_ROWS = 12, TIMELINE_SECONDS = 3600;
const ENDINGS = {
  preempted: "was preempted",
  killed: "was killed, since its grace period ran out",
  resized: "was resized",
  "node lost": "was lost with its node",
};

function bestCell(job, now) {
  if (!job.best.length) return html("td");
  const values = job.best.map(([, value]) => value), low = Math.min(...values), high = Math.max(...values);
  const start = job.best[0][0], end = Math.max(job.ended ?? now, start + 1);
  const x = (time) => (1 + (98 * (time - start)) / (end - start)).toFixed(1);
  const y = (value) => (high > low ? 20 - (18 * (value / 2 - low / 2)) / (high / 2 - low / 2) : 11).toFixed(1);
  const line = svg("path", { d: steps(job.best, x, y, end), fill: "none", stroke: colourOf(job.number), "stroke-width": 1.5 });
  const short = (value) => String(Number(value.toPrecision(4)));
  const about = svg("title", {}, `from ${short(values[0])} at ${clock(start)}`);
  return html("td", "best", svg("svg", { width: 100, height: 22 }, about, line), short(values.at(-1)), html("small", "", ` ${job.metric}`));
}

function trialsCell({ number, total, done, failed, running }) {
  if (!total) return html("td");
  const bar = gauge([[colourOf(number), done - failed], ["var(--alarm)", failed], [`${colourOf(number)}55`, running]], total);
  return html("td", "trials", bar, `${count(done)} / ${count(total)}`,
    running && html("small", "", ` · ${count(running)} running`), failed && html("small", "failed", ` · ${count(failed)} failed`));
}

// The causes are folded away for a job that runs, unless the reader has said otherwise.
const unfolded = new Map();

function reasonFor({ number, state, reason }) {
  const [first, ...causes] = reason.split("\n");
  if (!causes.length) return first;
  const summary = html("summary", "", first), details = html("details", "", summary, ...causes.map((cause) => html("p", "", cause)));
  details.open = unfolded.get(number) ?? state === "waiting";
  details.dataset.job = number;
  summary.addEventListener("click", () => unfolded.set(number, !details.open));
  return details;
}

function drawJobs({ jobs, jobs_left_out: leftOut, now }) {
  const rows = jobs.flatMap((job) => {
    const name = html("td", "", swatch(job.number), html("b", "", job.name), html("small", "", ` ${job.id}`));
    name.title = job.name;
    const row = html("tr", "job", name, html("td", job.state, job.state), html("td", "", job.queue),
      html("td", "", String(job.priority), job.adaptive && html("small", "", " adaptive")),
      html("td", "holds", job.holds), trialsCell(job), bestCell(job, now));
    if (!job.reason) return [row];
    const reason = html("td", "", reasonFor(job));
    reason.colSpan = row.cells.length;
    return [row, html("tr", "reason", reason)];
  });
  fill(byId("jobs"), rows);
  byId("jobs-left-out").textContent = !jobs.length ? "None yet. A call of ty.run or trialyard run appears here."
    : leftOut ? `${count(leftOut)} more are left out; trialyard status lists all.` : "";
}

function timeTicks(start, end, x, height, most) {
  const step = [5, 10, 30, 60, 120, 300, 600, 1800].find((each) => (end - start) / each <= most) ?? 3600;
  const ticks = [];
  for (let time = Math.ceil(start / step) * step; time <= end; time += step) {
    ticks.push(svg("line", { class: "grid", x1: x(time), x2: x(time), y1: 0, y2: height }),
      svg("text", { x: x(time), y: height + 14, "text-anchor": "middle" }, clock(time).slice(0, step < 60 ? 8 : 5)));
  }
  return ticks;
}

function drawTimeline({ jobs, interruptions, now }) {
  const recent = jobs.filter(({ leases }) => leases.length && (leases.at(-1)[1] || leases.at(-1)[0] > now - TIMELINE_SECONDS));
  const shown = recent.slice(0, TIMELINE_ROWS).sort((a, b) => a.number - b.number);
  const start = Math.max(now - TIMELINE_SECONDS, Math.min(now - 30, ...shown.map((job) => job.leases[0][0] - 2)));
  const chart = byId("timeline"), left = 140, right = chart.clientWidth - 56, row = 34;
  const x = (time) => (left + ((right - left) * Math.max(0, time - start)) / (now - start)).toFixed(1);
  const rows = shown.map((job, index) => {
    const floor = (index + 1) * row, most = Math.max(1, ...job.leases.map(([, held]) => held));
    const y = (held) => (floor - (held / most) * (row - 11)).toFixed(1);
    const marks = interruptions.filter((each) => each.job === job.number && each.time >= start).map((each) =>
      svg("path", { class: "interrupted", d: `M${x(each.time)} ${floor - row + 12}l-5-9h10z` }, svg("title", {}, sentence(each))));
    const label = [...job.name].length > 18 ? `${[...job.name].slice(0, 17).join("")}…` : job.name;
    return svg("g", {},
      svg("text", { class: "label", x: 0, y: floor - 7 }, label, svg("title", {}, job.name)),
      svg("line", { class: "grid", x1: left, x2: right, y1: floor, y2: floor }),
      svg("path", { d: `${steps(job.leases, x, y, now)}V${floor}H${x(job.leases[0][0])}z`, fill: colourOf(job.number), opacity: 0.85 }),
      svg("text", { x: right + 6, y: floor - 7 }, `max ${count(most)}`), ...marks);
  });
  chart.setAttribute("height", shown.length * row + 20);
  fill(chart, shown.length ? [...rows.reverse(), ...timeTicks(start, now, x, shown.length * row, (right - left) / 90)].reverse()
    : [svg("text", { y: 14 }, "No lease in the last hour.")]);
  const lines = interruptions.slice(-50).reverse().map((each) => html("div", "", html("span", "muted", `${clock(each.time)} `), sentence(each)));
  fill(byId("interruptions"), lines);
}

const sentence = ({ name, lease, node, ending }) => `${name}: lease ${lease} on ${node} ${ENDINGS[ending]}`;

function queueRow({ name, used, guarantee, limit, capacity }) {
  const whole = Math.max(capacity, used, guarantee ?? 0, limit ?? 0);
  const own = Math.min(used, guarantee ?? used);
  const bar = gauge([["#5b7fb8", own], ["#5b7fb877", used - own]], whole);
  const facts = [];
  for (const [kind, value] of Object.entries({ guarantee, limit })) {
    if (value === null) continue;
    bar.appendChild(html("i", `notch ${kind}`)).style.left = `${whole ? (100 * value) / whole : 0}%`;
    facts.push(`${kind} ${amount(name, value)}`);
  }
  return [html("small", "", name), html("div", "", bar, facts.length && html("small", "", facts.join(" · "))), html("small", "", amount(name, used))];
}

function drawQueues({ queues }) {
  fill(byId("queues"), queues.map(({ name, weight, waiting, resources }) => html("div", "queue",
    html("div", "", html("b", "", name), weight !== 1 && html("small", "", ` · weight ${weight}`),
      waiting && html("small", "waiting", ` · ${plural(waiting, "job")} in line`), !resources.length && html("small", "", " · holds nothing")),
    ...resources.flatMap(queueRow))));
}
