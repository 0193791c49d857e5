// Learning curves: a plot for each metric, of several trials or of one.

const MOST_CURVE_PLOTS = 60;
const DOTS_UP_TO = 15; // A curve with so few points shows them, or one report would be invisible.

// `trials` have a `number`, a `colour` unless they are in the background, `isPinned`, `isGood`, and the
// `curves` from the head. Returns what is to be said about all the plots.
function drawCurves(parent, trials, { metric, mode }, onClick) {
  const names = new Set(
    trials.flatMap(({ curves }) => Object.keys(curves.metrics).filter((name) => curves.metrics[name].count)),
  );
  names.delete("training_iteration"); // It is the number of the report.
  const wanted = view.get("metrics").trim().toLowerCase();
  const ordered = inReadingOrder([...names], metric),
    hasOthers = ordered.some(({ isBookkeeping }) => !isBookkeeping);
  const matching = ordered
    .filter(({ name, isBookkeeping }) => (wanted ? name.toLowerCase().includes(wanted) : !(isBookkeeping && hasOthers)))
    .map(({ name }) => name);
  const folded = wanted ? [] : ordered.map(({ name }) => name).filter((name) => !matching.includes(name));
  drawPlots(
    parent,
    matching.slice(0, MOST_CURVE_PLOTS).map((name) => curvePlot(name, trials, name === metric && mode, onClick)),
  );
  const unread = sum(trials.map(({ curves }) => curves.unread));
  return sentences(
    !names.size && !unread && "No number has been reported.",
    unread && `Reading ${plural(unread, "more report")}…`,
    names.size > parent.children.length + folded.length &&
      `${count(parent.children.length)} of ${count(names.size)} metrics are shown: filter by name for others.`,
    folded.length && `Left out, unless you filter for them: ${folded.join(", ")}.`,
    trials.some(({ curves }) => curves.has_more_metrics) &&
      "Some trials have too many metrics, and only their first are read.",
  );
}

function curvePlot(name, trials, mode, onClick) {
  const reported = trials
    .map((trial) => ({ ...trial, curve: entryOf(trial.curves.metrics, name) }))
    .filter(({ curve }) => curve);
  const drawn = reported.filter(({ curve }) => curve.count),
    valuesOf = ({ curve }) => curve.values;
  const scale = scaleFor(
    drawn.map(valuesOf),
    mode,
    view.get("full"),
    drawn.filter(({ isGood }) => isGood).flatMap(valuesOf),
  );
  const points = sum(drawn.map(({ curve }) => curve.values.length)),
    all = sum(drawn.map(({ curve }) => curve.count));
  const skipped = sum(reported.map(({ curve }) => curve.not_drawn)),
    hasPins = drawn.some((trial) => trial.isPinned);
  const series = ({ number, colour, isPinned, curve }) => ({
    type: "line",
    id: String(number),
    name: trialId(number),
    color: colour ?? theme.faint,
    z: isPinned ? 5 : colour ? 4 : 2,
    // Far beyond the axis, a line's coordinates would be too large for a browser to draw.
    data: curve.steps.map((step, index) => [step, withinReach(curve.values[index], scale), curve.values[index]]),
    lineStyle: { width: isPinned ? 3 : colour ? 1.6 : 1, opacity: hasPins && !isPinned ? 0.45 : 1 },
    symbol: "circle",
    symbolSize: 4,
    showSymbol: curve.values.length <= DOTS_UP_TO,
    triggerLineEvent: true,
    emphasis: { lineStyle: { width: 3 } },
  });
  return {
    title: name,
    notes: [
      ...scale.notes,
      drawn.length < trials.length && `${plural(trials.length - drawn.length, "trial")} without it.`,
      points < all && `${count(points)} of ${count(all)} points are drawn, with every stretch's lowest and highest.`,
      skipped && `${plural(skipped, "value")} not drawn: NaN, infinite or no number.`,
    ],
    version: JSON.stringify([
      view.get("full"),
      drawn.map((trial) => [
        trial.number,
        trial.colour,
        trial.isPinned,
        trial.isGood,
        trial.curves.attempts,
        trial.curves.reports,
      ]),
    ]),
    options: () => ({
      xAxis: axis("value", { name: "report", minInterval: 1, splitNumber: 4 }),
      yAxis: scale.axis(),
      tooltip: tooltip(curveLines, { trigger: "axis", axisPointer: { axis: "x" } }),
      series: drawn.map(series),
    }),
    onClick: onClick && ((point) => onClick(drawn[point.seriesIndex].number)),
  };

  function curveLines(found) {
    const named = found.filter((point) => drawn[point.seriesIndex].colour),
      listed = (named.length ? named : found).slice(0, 10);
    const lines = listed.map((point) => [swatch(point.color), `${point.seriesName}: ${rounded(point.value[2])}`]);
    return [
      `report ${count(found[0].value[0])}`,
      ...lines,
      ...(found.length > listed.length ? [`and ${count(found.length - listed.length)} more`] : []),
    ];
  }
}

function withinReach(value, { low, high }) {
  const reach = 100 * (high - low);
  return Math.min(high + reach, Math.max(low - reach, value));
}
