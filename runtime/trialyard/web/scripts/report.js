// The stored report. It has the head's answers with it, and shows a trial's page in place of the sweep's.

const stored = JSON.parse(byId("data").textContent);
const page = new SweepPage({
  trial: async (number) => stored.trials[number],
  curves: async () => stored.curves,
  trialHref: (number) => `#trial=${number}`,
});
let shownTrial = null;

view.onChange = () => {
  const number = view.get("trial"),
    trial = entryOf(stored.trials, number);
  byId("trial").hidden = !trial;
  show(
    byId("notice"),
    number &&
      !trial &&
      `This file has the pages of the best ${plural(Object.keys(stored.trials).length, "trial")} only, and not that of ${trialId(number)}. trialyard results --json has all.`,
  );
  if (trial) drawTrial(trial, stored.curves[number], stored.written, link("#", "All trials"));
  else if (!number) page.sweep ? page.redraw() : page.take(stored.sweep);
  byId("sweep").hidden = Boolean(number);
  if (shownTrial !== null && number !== shownTrial) scrollTo(0, 0);
  shownTrial = number;
};

fill(byId("tally"), `${tallyOf(stored.sweep.counts)}, as of ${dateAndTime(stored.written)}`);
view.changed();
