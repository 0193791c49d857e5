// The values of trials, as `summary/values.py` sends them: a number, a text, or a record with its `text`.
// A value that a trial lacks is null or undefined.

const numberOf = (cell) => (typeof cell === "number" ? cell : cell?.number ? Number(cell.number) : NaN);
const exactNumber = (cell) => (/^-?\d+$/.test(cell.number) ? BigInt(cell.number) : numberOf(cell));
const isPlottable = (cell) => typeof cell === "number" && Math.abs(cell) < 1e150;
const exactText = (cell) => (cell == null ? "" : (cell.text ?? String(cell)));
const shortText = (cell) => (typeof cell === "number" ? rounded(cell) : exactText(cell));
// As a key of a Map, it tells the text "None" from the value None.
const identityOf = (cell) => (cell?.text === undefined ? (cell ?? null) : `\0${cell.text}`);
const kindOf = (cell) => (cell == null ? 3 : !Number.isNaN(numberOf(cell)) ? 0 : cell.items ? 1 : 2);

// Numbers come first, then lists, then other text, and missing values last, whichever way `sign` sorts.
function compareCells(a, b, sign = 1) {
  const kind = kindOf(a);
  if (kind !== kindOf(b) || kind === 3) return kind - kindOf(b);
  if (kind === 0) return sign * ((exactNumber(a) > exactNumber(b)) - (exactNumber(a) < exactNumber(b)));
  if (kind === 2) return sign * BY_NAME.compare(exactText(a), exactText(b));
  const orders = a.items.slice(0, b.items.length).map((item, index) => compareCells(item, b.items[index]));
  return sign * (orders.find(Boolean) ?? a.items.length - b.items.length);
}

// A user's key may be any word, such as "constructor", which every object seems to have.
const entryOf = (record, name) => (Object.hasOwn(record, name) ? record[name] : undefined);

// Metrics that count or keep the books, and say nothing of how a trial does. The second are those that Ray Tune adds.
const COUNTERS = ["step", "epoch", "global_step", "iteration"];
const TUNES_OWN = [
  "done",
  "pid",
  "timestamp",
  "date",
  "hostname",
  "node_ip",
  "trial_id",
  "experiment_tag",
  "should_checkpoint",
  "checkpoint_dir_name",
  "time_this_iter_s",
  "time_total_s",
  "time_since_restore",
  "iterations_since_restore",
];

// The sweep's own metric comes first, and those above last.
function inReadingOrder(names, metric) {
  const dull = new Set([...COUNTERS, ...(names.includes("iterations_since_restore") ? TUNES_OWN : [])]);
  const place = (name) => (name === metric ? 0 : dull.has(name) ? 2 : 1);
  return names.toSorted((a, b) => place(a) - place(b)).map((name) => ({ name, isBookkeeping: place(name) === 2 }));
}
