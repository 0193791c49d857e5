// How much each parameter has mattered.

const FEWEST_TO_JUDGE = 8,
  MOST_BARS = 8,
  CHANCE = 0.05;

// Sorts the parameters, and gives each its importance for the `score`, and for `failure`, where a score is null.
// The two are apart, since failures that have nothing to do with the parameters would drown out what decides the score.
function byImportance(parameters, scores) {
  const scoreRanks = ranksOf(scores.filter((score) => score !== null)),
    failureRanks = ranksOf(scores.map((score) => Number(score === null)));
  const judged = parameters.map((each) => ({
    ...each,
    score: importanceOf(
      { ...each, places: each.places.filter((_, index) => scores[index] !== null) },
      scoreRanks,
      parameters.length,
    ),
    failure: scoreRanks.length < scores.length ? importanceOf(each, failureRanks, parameters.length) : {},
  }));
  const weight = (each) => highest(findingsOf(each).map(weightOf));
  return judged.sort((a, b) => weight(b) - weight(a));
}

const findingsOf = ({ name, score, failure }) => [
  { name, ...score },
  ...(failure.isClear ? [{ name: `${name}: failures`, isOfFailure: true, ...failure }] : []),
];
const weightOf = ({ share, isClear }) => (share ?? -1) + (isClear ? 2 : 0);

// Equal values share the mean of their ranks.
function ranksOf(values) {
  const first = new Map(),
    last = new Map();
  ascending(values).forEach((value, rank) => {
    if (!first.has(value)) first.set(value, rank);
    last.set(value, rank);
  });
  return values.map((value) => (first.get(value) + last.get(value)) / 2);
}

// The share of the variance in the trials' ranks that lies between this parameter's groups, less what chance would
// give (Kelley's epsilon squared). Ranks, since one diverged trial would otherwise decide it. It is null if it cannot
// be told. `isClear` if chance would seldom give as much to any one of so many `parameters` (Kruskal-Wallis).
function importanceOf({ categories, places }, ranks, parameters) {
  const total = ranks.length,
    mean = (total - 1) / 2,
    bins = Math.min(10, Math.floor(Math.sqrt(total)));
  const numbers = ascending(categories ? [] : places.filter((place) => place !== null)),
    groups = new Map();
  const edges = Array.from({ length: bins }, (_, bin) => numbers[Math.floor((bin * numbers.length) / bins)]);
  ranks.forEach((rank, index) => {
    const key =
      categories || places[index] === null ? places[index] : edges.findLastIndex((edge) => edge <= places[index]);
    const group = groups.get(key) ?? groups.set(key, { size: 0, sum: 0 }).get(key);
    group.size += 1;
    group.sum += rank - mean;
  });
  const all = sum(ranks.map((rank) => (rank - mean) ** 2));
  if (total < FEWEST_TO_JUDGE || groups.size > total / 2 || !all) return { share: null, isClear: false };
  const between = sum([...groups.values()].map((group) => group.sum ** 2 / group.size));
  const share = Math.max(0, 1 - (all - between) / (total - groups.size) / (all / (total - 1)));
  return {
    share,
    isClear: groups.size > 1 && chiSquaredTail(((total - 1) * between) / all, groups.size - 1) < CHANCE / parameters,
  };
}

// By Wilson and Hilferty's approximation with a normal distribution, whose tail is in turn close to a logistic one.
function chiSquaredTail(value, degrees) {
  const variance = 2 / (9 * degrees),
    z = (Math.cbrt(value / degrees) - 1 + variance) / Math.sqrt(variance);
  return 1 / (1 + Math.exp(1.5976 * z + 0.070566 * z ** 3));
}

function drawImportance(parameters) {
  const findings = parameters.flatMap(findingsOf).sort((a, b) => weightOf(b) - weightOf(a));
  const judged = findings.filter(({ share }) => share !== null),
    shown = judged.slice(0, MOST_BARS);
  const bars = shown.map(({ name, share, isClear, isOfFailure }) =>
    html(
      "div",
      isClear ? "importance clear" : "importance",
      html("span", "", name),
      gauge([[isOfFailure ? "var(--alarm)" : isClear ? PALETTE[0] : "var(--faint)", share]], 1),
      note(`${Math.round(100 * share)}%${isClear ? "" : "?"}`),
    ),
  );
  show(
    byId("importance"),
    bars.length && [
      html("h3", "", "What mattered"),
      html("div", "bars", bars),
      note(
        sentences(
          "How much of the trials' ranking each parameter explains by itself; one that matters only together with another reads as 0.",
          shown.some(({ isOfFailure }) => isOfFailure) &&
            "A red bar is how much it explains of which trials failed or diverged.",
          shown.some(({ isClear }) => !isClear) && "A grey bar with a question mark may well be chance.",
          judged.length > bars.length &&
            `Left out: ${count(judged.length - bars.length)} more, which the plots have in order.`,
          judged.length < findings.length &&
            `Too few trials to judge ${findings
              .filter(({ share }) => share === null)
              .map(({ name }) => name)
              .join(", ")}.`,
        ),
      ),
    ],
  );
}
