// The table of trials: its columns, and which trials it shows in which order.

const PAGE_ROWS = 50,
  MOST_COLUMNS = 40;
const COMPARISONS = {
  "=": (order) => !order,
  "!=": Boolean,
  "<": (order) => order < 0,
  "<=": (order) => order <= 0,
  ">": (order) => order > 0,
  ">=": (order) => order >= 0,
};

// A column's `key` names it in an address. The best trial comes first when it is sorted by "score" with its `sign`.
function columnsOf(sweep, trials) {
  const parameters = new Set(),
    metrics = new Set(),
    first = sweep.first_config;
  for (const trial of trials) {
    for (const name in trial.config) parameters.add(name);
    for (const name in trial.metrics) metrics.add(name);
  }
  if (sweep.rank_by === "last") metrics.delete(sweep.metric);
  metrics.delete("training_iteration");
  const own = (name, read = (trial) => trial[name]) => ({ key: name, name, read });
  const order = [...new Set([...Object.keys(first), ...parameters])];
  const found = {
    parameters: order
      .filter((name) => parameters.has(name))
      .map((name) => ({
        key: `config/${name}`,
        name,
        read: ({ config }) => entryOf(Object.hasOwn(config, name) ? config : first, name),
      })),
    metrics: inReadingOrder([...metrics]).map(({ name, isBookkeeping }) => ({
      key: `metrics/${name}`,
      isBookkeeping,
      name: name === sweep.metric ? `last ${name}` : name,
      read: (trial) => entryOf(trial.metrics, name),
    })),
    score: sweep.metric && {
      key: "score",
      name: sweep.metric,
      read: (trial) => trial.score ?? entryOf(trial.metrics, sweep.metric),
    },
    constants: order.length - parameters.size,
  };
  const before = [
    own("trial", ({ number }) => ({ text: trialId(number), number: String(number) })),
    own("status"),
    found.score,
  ].filter(Boolean);
  const after = ["reports", "seconds", "attempts", "preemptions"].map((name) => own(name));
  found.all = [...before, ...found.parameters, ...found.metrics, ...after];
  found.shown = [
    ...before,
    ...found.parameters.slice(0, MOST_COLUMNS),
    ...found.metrics.slice(0, MOST_COLUMNS),
    ...after,
  ];
  return found;
}

// Each word must hold. One such as `lr<0.01` compares a column, and any other is looked for in all of them, and in the
// trial's error, which `errors` has by its key. Quotes keep words together.
function searchFor(text, columns, errors) {
  const words = text.replace(/\s*(<=|>=|!=|==|=|<|>)\s*/g, "$1").match(/(?:"[^"]*"|'[^']*'|\S)+/g) ?? [],
    problems = [];
  const holdsText = (wanted) => (trial) =>
    errors.get(trial.error)?.toLowerCase().includes(wanted) ||
    columns.some(({ read }) => exactText(read(trial)).toLowerCase().includes(wanted));
  const tests = words
    .map((quoted) => quoted.replace(/(^|[=<>])(["'])(.*?)\2/g, "$1$3"))
    .map((word) => {
      const [, name, operator, given] = word.match(/^(.+?)(<=|>=|!=|==|=|<|>)(.+)$/) ?? [];
      const column = columns.find((each) => each.key === name) ?? columns.find((each) => each.name === name);
      if (name && !column)
        problems.push(`There is no column ${name}, so “${word}” is looked for as text. Quote a name that has spaces.`);
      if (!column) return holdsText(word.toLowerCase());
      const wanted = Number.isNaN(Number(given)) ? given : { text: given, number: given },
        plain = (each) => each.replaceAll(" ", "").toLowerCase();
      return (trial) => {
        // A number that is copied from its cell is rounded.
        const cell = column.read(trial),
          isSame = [exactText(cell), shortText(cell)].map(plain).includes(plain(given));
        if (!isSame && kindOf(cell) !== kindOf(wanted)) return operator === "!=";
        return COMPARISONS[operator.replace("==", "=")](isSame ? 0 : compareCells(cell, wanted));
      };
    });
  return { problems, matches: (trial) => tests.every((test) => test(trial)) };
}

// Best first, as the head ranks them: failed trials and those without a score come last.
function ranked(sweep, trials) {
  const sign = sweep.mode === "max" ? -1 : 1,
    score = (trial) => (trial.status === "failed" ? null : trial.score);
  return trials.toSorted((a, b) => compareCells(score(a), score(b), sign) || a.number - b.number);
}

function sorted(trials, columns) {
  const column = columns.all.find(({ key }) => key === view.get("sort")),
    sign = view.get("descending") ? -1 : 1;
  if (!column) return trials;
  return trials
    .map((trial) => [column.read(trial), trial])
    .sort(([a], [b]) => compareCells(a, b, sign))
    .map(([, trial]) => trial);
}

function pageOf(trials) {
  const last = Math.max(1, Math.ceil(trials.length / PAGE_ROWS)),
    number = Math.min(last, Math.max(1, parseInt(view.get("page")) || 1));
  return {
    number,
    last,
    first: (number - 1) * PAGE_ROWS,
    trials: trials.slice((number - 1) * PAGE_ROWS, number * PAGE_ROWS),
  };
}

const statusText = (trial) => (trial.is_pruned ? "stopped early" : trial.status);

function trialRow(trial, { columns, colours, pinned, source }) {
  const { number } = trial,
    isPinned = pinned.includes(number),
    id = trialId(number);
  const pin = button(
    "pin",
    number,
    { class: "pin", "aria-pressed": String(isPinned), "aria-label": `Pin ${id}` },
    swatch(colours.get(number) ?? "var(--faint)"),
  );
  const cells = columns.shown
    .slice(2)
    .map(({ read }) => html("td", { title: exactText(read(trial)) }, shortText(read(trial))));
  return html(
    "tr",
    { "data-key": number, "data-action": "pin", "data-value": number, class: isPinned && "pinned" },
    html("td", "", pin, link(source.trialHref(number), id)),
    html("td", trial.status, statusText(trial)),
    cells,
  );
}

function drawTable(shown) {
  const { columns, page, matching, sweep } = shown,
    order = view.get("descending") ? "descending" : "ascending";
  const headings = columns.shown.map(({ key, name }) =>
    html(
      "th",
      {
        "data-key": key,
        "aria-sort": key === view.get("sort") && order,
        class: key.startsWith("config/") && "parameter",
      },
      button("sort", key, { title: key }, name),
    ),
  );
  const above = shown.pinnedTrials.filter((trial) => !page.trials.includes(trial));
  fill(
    byId("trials"),
    html("thead", "", html("tr", "", headings)),
    html(
      "tbody",
      "",
      [...above, ...page.trials].map((trial) => trialRow(trial, shown)),
    ),
  );
  const turn = (label, number) =>
    button("page", number, { "aria-disabled": String(number < 1 || number > page.last) }, label);
  const range = `${count(page.first + Math.sign(page.trials.length))}–${count(page.first + page.trials.length)} of ${count(matching.length)}`;
  fill(
    byId("pages"),
    html("span", "", range),
    page.last > 1 && [turn("Previous", page.number - 1), turn("Next", page.number + 1)],
  );
  const hidden = columns.all.length - columns.shown.length;
  fill(
    byId("table-note"),
    sentences(
      sweep.metric && !view.get("sort") && "Best first.",
      "Numbers are rounded; a trial's page has them exactly.",
      columns.metrics.length &&
        `Other metrics have their latest value in a trial's last ${sweep.reports_read > 1 ? `${sweep.reports_read} reports` : "report"}.`,
      columns.constants && `Left out: ${plural(columns.constants, "parameter")} that all trials share.`,
      hidden && `Left out: ${plural(hidden, "more column")}, which the search still covers.`,
    ),
  );
}

// A third click goes back to the best first.
actions.sort = (key) => {
  const isSame = view.get("sort") === key,
    isDescending = isSame && view.get("descending");
  view.set({ sort: !isDescending && key, descending: isSame && !isDescending && "1", page: "" });
};
actions.page = (number, element) => element.ariaDisabled === "true" || view.set({ page: number });
