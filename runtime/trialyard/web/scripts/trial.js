// A trial's page, apart from its log and its files, which only the head has.

const OUTCOME_COLOURS = { running: "var(--good)", completed: PALETTE[0], failed: "var(--alarm)", lost: "var(--alarm)" };
const language = () => (view.get("as") === "JSON" ? "JSON" : "Python");
actions.language = (name) => view.set({ as: name === "JSON" && name });

const configTools = (id) =>
  html(
    "span",
    "tools",
    ["Python", "JSON"].map((name) => button("language", name, { "aria-pressed": String(name === language()) }, name)),
    copyButton(id),
  );
const configText = (config, id) => [
  html("pre", { id, class: "code", tabindex: 0 }, config[language()]),
  note("An object that is not plain data stands here as a short description."),
];

// `trial` is from `summary/trial.py`, and `curves` from `summary/curves.py`. `tools` go beside the heading.
function drawTrial(trial, curves, now, tools) {
  byId("trial").hidden = false;
  fill(
    byId("trial-heading"),
    html("h1", "", trialId(trial.number)),
    html("span", trial.status, trial.status),
    trial.score !== null && html("span", "", html("b", "", exactText(trial.score)), ` ${trial.metric}`),
    html("span", "tools", tools),
  );
  show(byId("trial-error"), trial.error && [heading("Error"), html("pre", "failed", trial.error)]);
  drawAttempts(trial.attempts, now);
  fill(byId("config"), heading("Config", configTools("trial-config")), configText(trial.config, "trial-config"));
  if (!curves) return;
  const said = drawCurves(byId("trial-plots"), [{ number: trial.number, colour: PALETTE[0], curves }], {
    metric: trial.metric,
  });
  const rows = Object.entries(curves.metrics).map(([name, { last, values, count: drawn, not_drawn: others }]) =>
    html(
      "tr",
      "",
      html("td", "wraps", name),
      html("td", typeof last === "number" ? "" : "wraps", exactText(last)),
      [lowest, highest].map((pick) => html("td", { title: drawn ? pick(values) : "" }, drawn && rounded(pick(values)))),
      html("td", "", count(drawn + others)),
    ),
  );
  fill(
    byId("metrics"),
    heading("Metrics", note(sentences(`From ${plural(curves.reports, "report")}.`, said))),
    rows.length &&
      html("div", "scrolls", html("table", "", tableOf(["Metric", "Latest", "Lowest", "Highest", "Reports"], rows))),
  );
}

function drawAttempts(attempts, now) {
  if (!attempts.length) return fill(byId("attempts"), heading("Attempts", note("None is recorded.")));
  const endOf = ({ started, ended, outcome }) => Math.max(started, ended ?? (outcome === "running" ? now : started));
  const start = lowest(attempts.map(({ started }) => started)),
    span = Math.max(highest(attempts.map(endOf)) - start, 0.001);
  const rows = attempts.map((attempt) => {
    const { number, started, ended, outcome, cause, node_name: node } = attempt,
      seconds = endOf(attempt) - started;
    const bar = gauge(
      [
        ["var(--free)", Math.min(started - start, 0.99 * span)],
        [OUTCOME_COLOURS[outcome] ?? "var(--caution)", Math.max(seconds, span / 100)],
      ],
      span,
    );
    return html(
      "div",
      { class: "attempt", "data-key": number },
      html("div", "", html("b", "", `${number}. `), html("span", outcome, outcome), cause && `: ${cause}`),
      bar,
      note(
        `On ${node}, from ${dateAndTime(started).slice(0, 10)} ${clock(started)}`,
        ended || outcome === "running"
          ? `, for ${duration(seconds)}`
          : ". Its driver went away, so its end is not known.",
      ),
      html("div", "uses", usesOf(attempt, seconds)),
    );
  });
  const earlier = attempts[0].number - 1;
  fill(
    byId("attempts"),
    heading(
      "Attempts",
      note(sentences(`Over ${duration(span)}.`, earlier > 0 && `Left out: the first ${count(earlier)}.`)),
    ),
    rows,
  );
}

// What it used, against what it was given. Use is measured on one node, or for the largest of its replicas.
function usesOf(attempt, seconds) {
  const [first, ...rest] = attempt.resources,
    bundles = sum(attempt.resources.map(([alike]) => alike)),
    given = first?.[1] ?? {};
  const described = ([alike, amounts]) =>
    `${bundles > 1 ? `${alike} × ` : ""}${Object.entries(amounts)
      .map(([name, value]) => `${amount(name, value)} ${name}`)
      .join(" + ")}`;
  const use = (label, used, whole, format, of = `${whole && format(whole)} asked for`) =>
    used !== null &&
    html(
      "div",
      "",
      note(`${label}: ${format(used)}${whole ? ` of ${of}` : first ? "; none asked for" : ""}`),
      whole && gauge([[used > whole ? "var(--alarm)" : "#5b7fb8", used]], whole),
    );
  const comparable = (name) => !rest.length && given[name];
  return [
    first && note(`Asked for ${attempt.resources.map(described).join(", ")}.`),
    attempt.cpu_seconds === null &&
      note(attempt.outcome === "running" ? "Its use is recorded when it ends." : "Its use was not measured."),
    use(
      "CPUs busy",
      attempt.cpu_seconds === null ? null : attempt.cpu_seconds / Math.max(seconds, 0.01),
      comparable("CPU"),
      count,
    ),
    use("Peak memory", attempt.peak_memory_bytes, comparable("memory"), bytes),
    use("GPUs busy", attempt.gpu_percent, 100, (percent) => `${Math.round(percent)}%`, "the time"),
    attempt.peak_gpu_memory_bytes !== null && note(`Peak GPU memory: ${bytes(attempt.peak_gpu_memory_bytes)}`),
  ];
}
