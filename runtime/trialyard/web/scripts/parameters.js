// Each parameter against the metric.

const MOST_PARAMETER_PLOTS = 60,
  MOST_CATEGORIES = 40,
  FEW_NUMBERS = 8,
  LABEL_LENGTH = 44;
const CROSS = "path://M0 0L10 10M10 0L0 10";

// The column that the reader has chosen, or else the sweep's metric, or else the first that tells trials apart.
function targetOf({ sweep, columns, ranking }) {
  const score = columns.score && { ...columns.score, mode: sweep.mode, which: sweep.rank_by };
  const choices = [score, ...columns.metrics].filter(
    (column) => column && ranking.some((trial) => isPlottable(column.read(trial))),
  );
  const varies = ({ read }) => new Set(ranking.map(read).filter(isPlottable)).size > 1;
  const usual = choices.find((each) => each === score || (!each.isBookkeeping && varies(each))) ?? choices[0];
  const target = choices.find(({ key }) => key === view.get("against")) ?? usual;
  byId("against").hidden = choices.length < 2;
  fill(
    byId("against"),
    choices.map((each) => html("option", { value: each.key }, `against ${each.name}`)),
  );
  byId("against").value = target?.key ?? "";
  return target;
}

function drawParameters(shown) {
  const { columns, matching } = shown,
    target = targetOf(shown);
  // A trial that failed or diverged has no value, but which parameters lead to that matters as much as any score.
  const isBad = (trial) => trial.status === "failed" || ["nan", "inf", "-inf"].includes(target.read(trial)?.text);
  const trials = target ? matching.filter((trial) => isBad(trial) || isPlottable(target.read(trial))) : [];
  const scores = trials.map((trial) => (isBad(trial) ? null : target.read(trial))),
    finite = scores.filter((score) => score !== null);
  const parameters = byImportance(
    (trials.length ? columns.parameters : []).map(({ name, read }) => layoutOf(name, trials.map(read))),
    scores,
  );

  const ofTheBest = scores.filter((score, index) => score !== null && shown.good.includes(trials[index].number));
  const scale = scaleFor(
    (finite.length ? finite : [0]).map((score) => [score]),
    target?.mode,
    view.get("full"),
    ofTheBest,
  );
  drawPlots(
    byId("parameter-plots"),
    parameters
      .slice(0, MOST_PARAMETER_PLOTS)
      .map((each) => parameterPlot(each, { ...shown, trials, scores, scale, target })),
  );
  drawImportance(parameters);
  const bad = trials.length - finite.length,
    missing = matching.length - trials.length;
  const unfinished = trials.filter(({ status }) => status === "running" || status === "pending").length;
  fill(
    byId("parameters-note"),
    sentences(
      !columns.parameters.length
        ? "No parameter varies."
        : !trials.length
          ? "No trial has a value to plot."
          : [
              `Each against the ${target.which ?? "latest"} ${target.name} of ${plural(trials.length, "trial")}${unfinished ? `, of which ${count(unfinished)} have not ended` : ""}.`,
              bad && `The red crosses at the edge are ${plural(bad, "trial")} that failed or diverged.`,
              missing && `Left out: ${plural(missing, "trial")} without a value.`,
              parameters.length > MOST_PARAMETER_PLOTS &&
                `Left out: the ${count(parameters.length - MOST_PARAMETER_PLOTS)} parameters that mattered least.`,
            ],
    ),
  );
}

// A parameter with many different numbers, or with few that seldom repeat, gets an axis of numbers.
// Any other has `categories`, in order.
function layoutOf(name, values) {
  const distinct = new Map();
  for (const value of values) distinct.set(identityOf(value), value);
  const all = [...distinct.values()];
  const numbers = all.filter(isPlottable).length;
  if (numbers > FEW_NUMBERS || (numbers === all.length && numbers > Math.max(2, values.length / 2)))
    return { name, values, categories: null, places: values.map((value) => (isPlottable(value) ? value : null)) };
  const categories = all.sort(compareCells),
    positions = new Map(categories.map((value, index) => [identityOf(value), index]));
  return { name, values, categories, places: values.map((value) => positions.get(identityOf(value))) };
}

// Long values, such as paths, often differ only near their end. So what they all begin with goes first.
function labelsOf(categories) {
  const texts = categories.map((value) => (value == null ? "(not set)" : shortText(value)));
  if (new Set(texts).size < texts.length)
    return categories.map((value) => (typeof value === "string" ? `"${value}"` : exactText(value) || "(not set)"));
  let shared = 0;
  while (texts.length > 1 && texts.every((text) => shared < text.length && text[shared] === texts[0][shared]))
    shared += 1;
  const longest = highest(texts.map((text) => text.length)),
    cut = Math.max(0, Math.min(shared - 4, longest - LABEL_LENGTH + 1));
  return texts
    .map((text) => (cut ? `…${text.slice(cut)}` : text))
    .map((text) =>
      text.length > LABEL_LENGTH ? `${text.slice(0, LABEL_LENGTH / 2)}…${text.slice(1 - LABEL_LENGTH / 2)}` : text,
    );
}

function parameterPlot(
  { name, values, categories, places },
  { trials, scores, scale, target, colours, pinned, version },
) {
  const metric = target.name,
    hasScores = scores.some((score) => score !== null);
  const labels = categories && labelsOf(categories.slice(0, MOST_CATEGORIES));
  const isSideways = Boolean(labels) && labels.length * highest(labels.map((label) => label.length + 2)) > 44;
  const drawn = [...trials.keys()].filter(
    (index) => places[index] !== null && (!labels || places[index] < labels.length),
  );
  const numbers = !labels && scaleFor([drawn.map((index) => places[index])], null, true);

  function options() {
    const indexes = labels && [...labels.keys()];
    const own = !labels
      ? numbers.axis({ splitNumber: 4 })
      : axis("value", {
          min: -0.5,
          max: labels.length - 0.5,
          splitLine: { show: false },
          inverse: isSideways,
          axisLabel: {
            customValues: indexes,
            formatter: (index) => labels[index],
            hideOverlap: false,
            showMinLabel: true,
            showMaxLabel: true,
            ...(isSideways && { width: 150, lineHeight: 13, overflow: "breakAll" }),
          },
        });
    const kinds = { rest: [], beyond: [], bad: [], marked: [] };
    for (const index of drawn) {
      const { number } = trials[index],
        score = Math.min(
          scale.high,
          Math.max(scale.low, scores[index] ?? (target.mode === "max" ? -Infinity : Infinity)),
        );
      // A little to one side, so that trials with the same score do not hide each other.
      const place = labels ? places[index] + 0.5 * (((number * 0.618034) % 1) - 0.5) : places[index];
      const value = [...(isSideways ? [score, place] : [place, score]), index];
      if (colours.has(number))
        kinds.marked.push({
          value,
          itemStyle: { color: colours.get(number) },
          symbolSize: pinned.includes(number) ? 13 : 9,
        });
      else kinds[scores[index] === null ? "bad" : score === scores[index] ? "rest" : "beyond"].push(value);
    }
    const dots = { type: "scatter", large: true, largeThreshold: 500, progressive: 0 };
    return {
      xAxis: isSideways
        ? scale.axis({ name: metric, splitNumber: 3, show: hasScores })
        : { ...own, name: "", inverse: false, show: true },
      yAxis: isSideways ? { ...own, show: true } : scale.axis({ inverse: false, show: hasScores }),
      tooltip: tooltip(({ value: [, , index] }) => [
        `${trialId(trials[index].number)}, ${statusText(trials[index])}`,
        `${name}: ${exactText(values[index])}`,
        `${metric}: ${scores[index] ?? "no finite value"}`,
      ]),
      series: [
        {
          ...dots,
          data: kinds.rest,
          color: theme.muted,
          symbolSize: drawn.length > 1000 ? 3 : 6,
          itemStyle: { opacity: 0.5 },
        },
        { ...dots, data: kinds.beyond, color: theme.text, symbol: "diamond", symbolSize: 7 },
        {
          type: "scatter",
          data: kinds.bad,
          progressive: 0,
          symbol: CROSS,
          symbolSize: 7,
          itemStyle: { borderColor: theme.alarm, borderWidth: 1.5 },
        },
        { type: "scatter", data: kinds.marked.reverse(), z: 4, itemStyle: { opacity: 1 } },
      ],
    };
  }

  const missing = trials.length - drawn.length,
    why = labels ? `beyond the first ${MOST_CATEGORIES} values` : "whose value is no finite number";
  return {
    title: `${metric} by ${name}`,
    version,
    options,
    notes: [
      scale.notes,
      numbers && numbers.notes[0] && `${name} is on a log scale.`,
      missing && `Left out: ${plural(missing, "trial")} ${why}.`,
    ].flat(),
    height: isSideways && Math.max(240, 70 + 32 * labels.length),
    onClick: ({ value: [, , index] }) => actions.pin(trials[index].number),
  };
}
