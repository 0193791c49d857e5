// The range and the kind of an axis.

// A trial is an outlier if it gets more than this many times as far from the median as the typical trial does.
const FAR = 6;
const ascending = (values) => Float64Array.from(values).sort();
const median = (values) => (values.length === 1 ? values : ascending(values))[(values.length - 1) >> 1];
const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

function suitsLog(values) {
  const high = highest(values),
    low = lowest(values);
  return low > 0 && high >= 20 * low && median(values) < high / 4;
}

// `trials` has a list of values for each. Returns the values of those that stay near the bulk, as measured after
// `scaled`. No trial is too far out on the good side of a sweep's metric, which its `mode` names.
function bulkOf(trials, scaled, mode) {
  const middle = median(trials.map((values) => median(values.map(scaled))));
  const reachOf = (values, sign) =>
    highest(values.map((value) => (sign ? sign * (scaled(value) - middle) : Math.abs(scaled(value) - middle))));
  const reaches = trials.map((values) => reachOf(values)).filter(Boolean),
    reach = reaches.length ? FAR * median(reaches) : 0;
  return trials.filter((values) => reachOf(values, { min: 1, max: -1 }[mode]) <= reach).flat();
}

// ECharts labels only the powers of ten, which may be a single one.
function logTicks(low, high) {
  const first = Math.floor(Math.log10(low)),
    decades = Math.log10(high / low),
    factors = decades < 2 ? [1, 2, 5] : decades < 3.5 ? [1, 3] : [1];
  const ticks = Array.from({ length: Math.ceil(decades) + 2 }, (_, index) =>
    factors.map((factor) => Number(`${factor}e${first + index}`)),
  ).flat();
  return ticks.filter((tick) => low <= tick && tick <= high).filter((_, index) => index % Math.ceil(decades / 7) === 0);
}

// One trial that diverged must not flatten all the others, so the axis fits the bulk, unless `isFull`.
// It always fits `ofTheBest`, the values of the best trials, which may well be far from all the rest.
function scaleFor(trials, mode, isFull, ofTheBest = []) {
  const all = trials.flat(),
    fitted = (scaled) => (isFull ? all : bulkOf(trials, scaled, mode).concat(ofTheBest));
  const logBulk = lowest(all) > 0 && fitted(Math.log10);
  const isLog = Boolean(logBulk) && suitsLog(logBulk),
    scaled = isLog ? Math.log10 : Number;
  const span = (values) => scaled(highest(values)) - scaled(lowest(values));
  const bulk = isLog ? logBulk : fitted(Number);
  const isCut = span(bulk) > 0 && span(all) > 2 * span(bulk);
  const kept = isCut ? bulk : all,
    margin = span(kept) / 20,
    unscaled = (value) => (isLog ? 10 ** value : value);
  const low = unscaled(scaled(lowest(kept)) - margin),
    high = unscaled(scaled(highest(kept)) + margin);
  const beyond = trials.filter((values) => values.some((value) => value < low || value > high)).length;
  const ticks = isLog ? logTicks(low, high) : undefined;
  const label = (value) =>
    !isLog && margin && margin < Math.abs(value) / 1e4
      ? String(Number(value.toPrecision(15)))
      : Math.abs(value) >= 1e6
        ? Number(value.toPrecision(5)).toExponential()
        : rounded(value);
  return {
    low,
    high,
    notes: [isLog && "Log scale.", beyond && `${plural(beyond, "trial")} beyond the axis: “full range” shows all.`],
    axis: (more) =>
      axis(isLog ? "log" : "value", {
        min: margin ? low : null,
        max: margin ? high : null,
        ...more,
        axisTick: { show: false, customValues: ticks },
        axisLabel: {
          showMinLabel: isLog || !margin,
          showMaxLabel: isLog || !margin,
          customValues: ticks,
          formatter: label,
        },
      }),
  };
}
