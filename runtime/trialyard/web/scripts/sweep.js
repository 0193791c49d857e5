// A sweep's page. Its `source` is the head or a stored report, and has `trial`, `curves` and `trialHref`.

const COLOURED = 5,
  MOST_PINS = 20,
  MANY_TRIALS = 1000;
const STATUSES = ["running", "pending", "completed", "stopped", "failed"];
const tallyOf = (counts) =>
  STATUSES.filter((status) => counts[status])
    .map((status) => `${count(counts[status])} ${status}`)
    .join(", ") || "no trials";
const pins = () =>
  view
    .get("pin")
    .split(",")
    .filter((each) => /^\d{1,10}$/.test(each))
    .map(Number)
    .slice(-MOST_PINS);

actions.pin = (given) => {
  const number = Number(given),
    before = pins();
  view.set({
    pin: (before.includes(number) ? before.filter((each) => each !== number) : [...before, number]).join(","),
  });
};

class SweepPage {
  trials = new Map();
  #curves = new Map();
  #isFetching = false;
  #bestVersion = null;
  #parametersDue;

  constructor(source) {
    this.source = source;
  }

  // Takes an answer of `summary/sweep.py`.
  take(changes) {
    if (changes.version) {
      if (changes.is_whole) this.trials.clear();
      for (const number of changes.removed) this.trials.delete(number);
      for (const trial of changes.trials) this.trials.set(trial.number, trial);
      this.sweep = changes;
      this.ranking = ranked(changes, [...this.trials.values()]);
      this.columns = columnsOf(changes, this.ranking);
      this.draw();
    }
    // Also if nothing has changed, since an earlier try may have failed.
    return Promise.all([this.#fetchCurves(), this.#drawBest()]);
  }

  draw() {
    if (!this.sweep) return;
    const { sweep, ranking, columns, source } = this,
      search = searchFor(
        view.get("search"),
        columns.all,
        new Map(sweep.errors.map(({ key, heading: cause }) => [key, cause])),
      );
    const [status, error] = [view.get("status"), view.get("error")];
    const matching = ranking.filter(
      (trial) => (!status || trial.status === status) && (!error || trial.error === error) && search.matches(trial),
    );
    const pinned = pins().filter((number) => this.trials.has(number)),
      page = pageOf(sorted(matching, columns));
    const best = matching
        .slice(0, COLOURED)
        .filter((trial) => trial.status !== "failed" && trial.reports)
        .map(({ number }) => number),
      others = pinned.filter((number) => !best.includes(number));
    const colours = new Map([
      ...best.map((number, rank) => [number, PALETTE[rank]]),
      ...others.map((number, index) => [number, PALETTE[COLOURED + (index % COLOURED)]]),
    ]);
    // Every axis fits these. They are at most a third, or a small sweep's diverged trial would be one of them.
    const good = sweep.best === null ? [] : best.slice(0, Math.ceil(matching.length / 3));
    const version = JSON.stringify([
      sweep.version,
      status,
      error,
      view.get("search"),
      view.get("full"),
      view.get("against"),
      pinned,
    ]);
    const shown = {
      sweep,
      columns,
      source,
      ranking,
      matching,
      page,
      pinned,
      colours,
      good,
      version,
      pinnedTrials: pinned.map((number) => this.trials.get(number)),
    };
    byId("sweep").hidden = false;
    drawErrors(shown);
    drawFilters(shown, search.problems);
    drawTable(shown);
    if (this.shown?.version !== version && !sweep.unread) {
      clearTimeout(this.#parametersDue);
      // It goes through every value of every trial, so with many it waits until the rest is on the screen.
      if (ranking.length > MANY_TRIALS) this.#parametersDue = setTimeout(() => drawParameters(shown), 200);
      else drawParameters(shown);
    }
    this.shown = shown;
    this.#drawCurves();
    this.#drawSettings();
  }

  redraw() {
    this.draw();
    return Promise.all([this.#fetchCurves(), this.#drawBest()]);
  }

  get #withCurves() {
    return [...new Set([...this.shown.pinnedTrials, ...this.shown.page.trials])].filter((trial) => trial.reports);
  }

  async #fetchCurves() {
    if (!this.shown || this.#isFetching) return;
    const isStale = ({ number, attempts, reports }) => {
      const known = this.#curves.get(number);
      return (
        known === undefined ||
        (known !== null &&
          (known.unread || known.attempts < attempts || (known.attempts === attempts && known.reports < reports)))
      );
    };
    this.#isFetching = true;
    try {
      // The reader may turn the page meanwhile, and long curves come a part at a time.
      for (let wanted; (wanted = this.#withCurves.filter(isStale).map(({ number }) => number)).length;) {
        const found = await this.source.curves(wanted),
          isNews = (number) => JSON.stringify(found[number] ?? null) !== JSON.stringify(this.#curves.get(number));
        if (!wanted.some(isNews)) break;
        for (const number of wanted) this.#curves.set(number, found[number] ?? null);
        this.#drawCurves();
      }
    } finally {
      this.#isFetching = false;
    }
  }

  #drawCurves() {
    const { sweep, colours, pinned, good, matching, page } = this.shown;
    const trials = this.#withCurves.map(({ number }) => ({
      number,
      colour: colours.get(number),
      isPinned: pinned.includes(number),
      isGood: good.includes(number),
      curves: this.#curves.get(number),
    }));
    const known = trials.filter(({ curves }) => curves),
      lacking = trials.filter(({ curves }) => curves === null).length;
    const said = drawCurves(byId("curve-plots"), known, sweep, actions.pin),
      isAwaited = known.length + lacking < trials.length;
    fill(
      byId("curves-note"),
      sentences(
        page.trials.length < matching.length &&
          `Of the ${count(page.trials.length)} trials on this page of the table, out of ${count(matching.length)}, and of those that are pinned.`,
        lacking && `Left out: ${plural(lacking, "trial")} whose curves are not in this file.`,
        !matching.length && this.trials.size
          ? "No trial matches."
          : isAwaited && !known.length
            ? "Reading…"
            : (known.length || !lacking) && said,
      ),
    );
  }

  async #drawBest() {
    if (!this.sweep) return;
    const { best, metric, mode, rank_by: rankBy, remark, advice } = this.sweep,
      trial = this.trials.get(best);
    const version = JSON.stringify([trial?.number, trial?.status, trial?.attempts]);
    if (trial && version !== this.#bestVersion)
      [this.best, this.#bestVersion] = [await this.source.trial(best), version];
    const said = [remark, ...advice].filter(Boolean).map((text) => html("p", "", text));
    if (!trial)
      return show(
        byId("best"),
        metric && html("p", "", `No trial has a score for ${metric}, failed trials and NaN aside.`),
        said,
      );
    const state = { running: "still running", pending: "not finished" }[trial.status];
    show(
      byId("best"),
      heading(
        ["Best trial: ", link(this.source.trialHref(best), trialId(best))],
        state && html("span", "running", state),
        note(`the ${mode === "max" ? "highest" : "lowest"} ${metric}, by each trial's ${rankBy} value`),
        configTools("best-config"),
      ),
      html("p", "score", html("b", "", exactText(trial.score)), ` ${metric}`),
      said,
      configText(this.best.config, "best-config"),
    );
  }

  #drawSettings() {
    const rows = Object.entries(this.sweep.settings).map(([name, text]) =>
      html("div", "", html("dt", "", name), html("dd", "", html("pre", "", text))),
    );
    fill(byId("settings"), heading("Settings"), html("dl", "", rows));
  }
}
