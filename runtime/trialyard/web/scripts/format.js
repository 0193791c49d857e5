// Colours, numbers and times.

const PALETTE = [
  "#2f6fde",
  "#e8862a",
  "#1fa187",
  "#a45cd6",
  "#d9589c",
  "#4db3e0",
  "#8fae2b",
  "#9c6b45",
  "#7a74d8",
  "#d4b02a",
];
const OUTSIDE = 0; // The job number that stands for plain Ray jobs.
const colourOf = (job) => (job === OUTSIDE ? "#7d8694" : PALETTE[(job - 1) % PALETTE.length]);

const BY_NAME = new Intl.Collator("en", { numeric: true });
const NUMBERS = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const TIMES = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DATES = new Intl.DateTimeFormat("sv-SE", { dateStyle: "short", timeStyle: "short" }); // As 2027-01-31 14:05.
const count = (number) => NUMBERS.format(number < 1000 ? number : Math.round(number));
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const clock = (seconds) => TIMES.format(seconds * 1000);
const dateAndTime = (seconds) => DATES.format(seconds * 1000);
const trialId = (number) => `trial-${String(number).padStart(5, "0")}`;
const sentences = (...parts) => parts.flat().filter(Boolean).join(" ");

// To five digits, for tables and axes. Whole numbers stay whole.
function rounded(number) {
  if (Number.isSafeInteger(number)) return String(number);
  const value = Number(number.toPrecision(5));
  return Math.abs(value) < 1e-4 || Math.abs(value) >= 1e9 ? value.toExponential() : String(value);
}

function duration(seconds) {
  const minutes = Math.floor(Math.round(seconds) / 60);
  if (minutes >= 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return minutes ? `${minutes} min ${Math.round(seconds) % 60} s` : `${count(seconds)} s`;
}

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const powerOf = (size) => Math.min(5, Math.floor(Math.log2(Math.max(1, size)) / 10));
const inUnit = (size, power) => count(Number((size / 1024 ** power).toFixed(size < 10 * 1024 ** power ? 1 : 0)));
const bytes = (size) => `${inUnit(size, powerOf(size))} ${UNITS[powerOf(size)]}`;
const amount = (name, value) => (name === "memory" || name === "GPU memory" ? bytes(value) : count(value));

// A part that would read as 0 in the unit of the whole gets its own.
function outOf(name, part, whole) {
  if (name !== "memory") return `${count(part)} / ${count(whole)}`;
  return `${!part || powerOf(part) === powerOf(whole) ? inUnit(part, powerOf(whole)) : bytes(part)} / ${bytes(whole)}`;
}
