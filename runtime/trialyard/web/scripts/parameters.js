// Each parameter against the metric, and how much each has mattered.

const MOST_PARAMETER_PLOTS = 60, MOST_CATEGORIES = 40, FEW_NUMBERS = 8, LABEL_LENGTH = 44, FEWEST_TO_JUDGE = 8, MOST_BARS = 8;

function drawParameters(shown) {
  const { sweep, columns, matching } = shown;
  const target = columns.score ? { name: sweep.metric, read: (trial) => trial.score } : columns.metrics.find(({ read }) => matching.some((trial) => isPlottable(read(trial))));
  const usable = target ? matching.filter((trial) => trial.status !== "failed" && isPlottable(target.read(trial))) : [];
  const scores = usable.map((trial) => target.read(trial)), ranks = ranksOf(scores);
  const parameters = (usable.length ? columns.parameters : []).map((column) => ({ name: column.name, values: usable.map(column.read) }));
  for (const each of parameters) Object.assign(each, layoutOf(each.values));
  for (const each of parameters) each.share = explainedShare(each, ranks);
  parameters.sort((a, b) => (b.share ?? -1) - (a.share ?? -1));

  const scale = usable.length && scaleFor(scores.map((score) => [score]), sweep.mode, view.get("full"));
  drawPlots(byId("parameter-plots"), parameters.slice(0, MOST_PARAMETER_PLOTS).map((each) => parameterPlot(each, { ...shown, usable, scores, scale, metric: target.name })));
  drawImportance(parameters.filter(({ share }) => share !== null), usable.length);
  const missing = matching.length - usable.length, unfinished = usable.filter(({ status }) => status === "running" || status === "pending").length;
  fill(byId("parameters-note"), sentences(
    !columns.parameters.length ? "No parameter varies." : !usable.length ? "No trial has a value to plot yet." : [
      `Each against the ${columns.score ? sweep.rank_by : "last"} ${target.name} of ${plural(usable.length, "trial")}${unfinished ? `, of which ${count(unfinished)} have not ended` : ""}.`,
      missing && `Left out: ${plural(missing, "trial")} that failed or have no finite value.`,
      parameters.length > MOST_PARAMETER_PLOTS && `Left out: the ${count(parameters.length - MOST_PARAMETER_PLOTS)} parameters that mattered least.`]));
}

// A parameter with many different numbers gets an axis of numbers. Any other has `categories`, in order.
function layoutOf(values) {
  const distinct = new Map();
  for (const value of values) distinct.set(identityOf(value), value);
  const all = [...distinct.values()];
  if (all.filter(isPlottable).length > FEW_NUMBERS) return { categories: null, places: values.map((value) => (isPlottable(value) ? value : null)) };
  const categories = all.sort(compareCells), positions = new Map(categories.map((value, index) => [identityOf(value), index]));
  return { categories, places: values.map((value) => positions.get(identityOf(value))) };
}

// Equal values share the mean of their ranks.
function ranksOf(values) {
  const first = new Map(), last = new Map();
  ascending(values).forEach((value, rank) => {
    if (!first.has(value)) first.set(value, rank);
    last.set(value, rank);
  });
  return values.map((value) => (first.get(value) + last.get(value)) / 2);
}

// The share of the variance in the trials' ranks that lies between this parameter's groups, less what chance would
// give (Kelley's epsilon squared). Ranks, since one diverged trial would otherwise decide it. Null if it cannot be told.
function explainedShare({ categories, places }, ranks) {
  const total = ranks.length, mean = (total - 1) / 2, bins = Math.min(10, Math.floor(Math.sqrt(total)));
  const numbers = ascending(categories ? [] : places.filter((place) => place !== null)), groups = new Map();
  const edges = Array.from({ length: bins }, (_, bin) => numbers[Math.floor((bin * numbers.length) / bins)]);
  ranks.forEach((rank, index) => {
    const key = categories || places[index] === null ? places[index] : edges.findLastIndex((edge) => edge <= places[index]);
    const group = groups.get(key) ?? groups.set(key, { size: 0, sum: 0 }).get(key);
    group.size += 1;
    group.sum += rank - mean;
  });
  const all = sum(ranks.map((rank) => (rank - mean) ** 2));
  if (total < FEWEST_TO_JUDGE || groups.size > total / 2 || !all) return null;
  const within = all - sum([...groups.values()].map((group) => group.sum ** 2 / group.size));
  return Math.max(0, 1 - (within / (total - groups.size)) / (all / (total - 1)));
}

function drawImportance(judged, trials) {
  const bars = judged.slice(0, MOST_BARS).map(({ name, share }) =>
    html("div", "importance", html("span", "", name), gauge([[PALETTE[0], share]], 1), note(`${Math.round(100 * share)}%`)));
  show(byId("importance"), bars.length && [html("h3", "", "What mattered"), html("div", "bars", bars), note(sentences(
    "How much of the trials' ranking each parameter explains by itself. One that matters only together with another reads as 0.",
    trials < 30 && `With ${count(trials)} trials this is a rough guide.`,
    judged.length > bars.length && `Left out: ${count(judged.length - bars.length)} more, which the plots have in order.`))]);
}

// Long values, such as paths, often differ only near their end. So what they all begin with goes first.
function labelsOf(categories) {
  const texts = categories.map((value) => (value == null ? "(not set)" : shortText(value)));
  if (new Set(texts).size < texts.length) return categories.map((value) => (typeof value === "string" ? `"${value}"` : exactText(value) || "(not set)"));
  let shared = 0;
  while (texts.length > 1 && texts.every((text) => shared < text.length && text[shared] === texts[0][shared])) shared += 1;
  const longest = highest(texts.map((text) => text.length)), cut = Math.max(0, Math.min(shared - 4, longest - LABEL_LENGTH + 1));
  return texts.map((text) => (cut ? `…${text.slice(cut)}` : text))
    .map((text) => (text.length > LABEL_LENGTH ? `${text.slice(0, LABEL_LENGTH / 2)}…${text.slice(1 - LABEL_LENGTH / 2)}` : text));
}

function parameterPlot({ name, values, categories, places }, { usable, scores, scale, metric, colours, pinned, version }) {
  const labels = categories && labelsOf(categories.slice(0, MOST_CATEGORIES));
  const isSideways = Boolean(labels) && labels.length * highest(labels.map((label) => label.length + 2)) > 44;
  const drawn = [...usable.keys()].filter((index) => places[index] !== null && (!labels || places[index] < labels.length));
  const numbers = !labels && scaleFor([drawn.map((index) => places[index])], null, true);

  function options() {
    const indexes = labels && [...labels.keys()];
    const own = !labels ? numbers.axis({ splitNumber: 4 }) : axis("value", { min: -0.5, max: labels.length - 0.5, splitLine: { show: false }, inverse: isSideways,
      axisLabel: { customValues: indexes, formatter: (index) => labels[index], hideOverlap: false, showMinLabel: true, showMaxLabel: true, ...(isSideways && { width: 150, overflow: "breakAll" }) } });
    const kinds = { rest: [], beyond: [], marked: [] };
    for (const index of drawn) {
      const { number } = usable[index], score = Math.min(scale.high, Math.max(scale.low, scores[index]));
      // A little to one side, so that trials with the same score do not hide each other.
      const place = labels ? places[index] + 0.5 * (((number * 0.618034) % 1) - 0.5) : places[index];
      const value = [...(isSideways ? [score, place] : [place, score]), index];
      if (colours.has(number)) kinds.marked.push({ value, itemStyle: { color: colours.get(number) }, symbolSize: pinned.includes(number) ? 13 : 9 });
      else kinds[score === scores[index] ? "rest" : "beyond"].push(value);
    }
    const dots = { type: "scatter", large: true, largeThreshold: 500, progressive: 0 };
    return {
      xAxis: isSideways ? scale.axis({ name: metric, splitNumber: 3 }) : { ...own, name: "", inverse: false },
      yAxis: isSideways ? own : scale.axis({ inverse: false }),
      tooltip: tooltip(({ value: [, , index] }) => [`${trialId(usable[index].number)}, ${statusText(usable[index])}`, `${name}: ${exactText(values[index])}`, `${metric}: ${scores[index]}`]),
      series: [
        { ...dots, data: kinds.rest, color: theme.muted, symbolSize: drawn.length > 1000 ? 3 : 6, itemStyle: { opacity: 0.5 } },
        { ...dots, data: kinds.beyond, color: theme.alarm, symbol: "diamond", symbolSize: 7 },
        { type: "scatter", data: kinds.marked.reverse(), z: 4, itemStyle: { opacity: 1 } },
      ],
    };
  }

  const missing = usable.length - drawn.length, why = labels ? `beyond the first ${MOST_CATEGORIES} values` : "whose value is no finite number";
  return {
    title: `${metric} by ${name}`, version, options,
    notes: [scale.notes, numbers && numbers.notes[0] && `${name} is on a log scale.`, missing && `Left out: ${plural(missing, "trial")} ${why}.`].flat(),
    height: isSideways && Math.max(240, 70 + 28 * labels.length),
    onClick: ({ value: [, , index] }) => actions.pin(usable[index].number),
  };
}
