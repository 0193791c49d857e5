// The range and the kind of an axis.

const FAR = 10; // So many times as far from the middle as the typical trial, a value is not let set the axis.
const ascending = (values) => Float64Array.from(values).sort();
const median = (values) => (values.length === 1 ? values : ascending(values))[(values.length - 1) >> 1];
const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

function suitsLog(values) {
  const high = highest(values), low = lowest(values);
  return low > 0 && high >= 20 * low && median(values) < high / 4;
}

// `trials` has a list of values for each. Returns the values near the bulk, as measured after `scaled`.
// Those on the good side of a sweep's metric, which its `mode` names, are always kept.
function bulkOf(trials, scaled, mode) {
  const middle = median(trials.map((values) => median(values.map(scaled))));
  const reaches = trials.map((values) => highest(values.map((value) => Math.abs(scaled(value) - middle)))).filter(Boolean);
  const reach = reaches.length ? FAR * median(reaches) : 0;
  return trials.flat().filter((value) => {
    const away = scaled(value) - middle;
    return Math.abs(away) <= reach || (mode === "min" && away < 0) || (mode === "max" && away > 0);
  });
}

// One trial that diverged must not flatten all the others, so the axis fits the bulk, unless `isFull`.
function scaleFor(trials, mode, isFull) {
  const all = trials.flat();
  const logBulk = lowest(all) > 0 && (isFull ? all : bulkOf(trials, Math.log10, mode));
  const isLog = Boolean(logBulk) && suitsLog(logBulk), scaled = isLog ? Math.log10 : Number;
  const span = (values) => scaled(highest(values)) - scaled(lowest(values));
  const bulk = isLog ? logBulk : isFull ? all : bulkOf(trials, Number, mode);
  const isCut = span(bulk) > 0 && span(all) > 2 * span(bulk);
  const kept = isCut ? bulk : all, margin = span(kept) / 20, unscaled = (value) => (isLog ? 10 ** value : value);
  const low = unscaled(scaled(lowest(kept)) - margin), high = unscaled(scaled(highest(kept)) + margin);
  const beyond = trials.filter((values) => values.some((value) => value < low || value > high)).length;
  return {
    low, high,
    notes: [isLog && "Log scale.", beyond && `${plural(beyond, "trial")} beyond the axis: “full range” shows all.`],
    axis: (more) => axis(isLog ? "log" : "value", {
      min: margin ? low : null, max: margin ? high : null, ...more,
      axisLabel: { showMinLabel: !margin, showMaxLabel: !margin, formatter: (value) => (margin && margin < Math.abs(value) / 1e4 ? String(Number(value.toPrecision(12))) : rounded(value)) },
    }),
  };
}
