// What narrows a sweep's plots and its table, and the legend that they share.

actions.status = (status) => view.set({ status: view.get("status") === status ? "" : status, error: "", page: "" });

function drawFilters({ sweep, ranking, matching, colours, pinned }, problems) {
  fill(
    byId("statuses"),
    STATUSES.filter((status) => sweep.counts[status] || view.get("status") === status).map((status) =>
      button(
        "status",
        status,
        { "data-key": status, class: status, "aria-pressed": String(view.get("status") === status) },
        `${count(sweep.counts[status] ?? 0)} ${status}`,
      ),
    ),
    view.get("error") && button("error", "", { "aria-pressed": "true" }, "one error ✕"),
  );
  fill(
    byId("filter-note"),
    sentences(
      problems,
      matching.length < ranking.length &&
        `The plots and the table have the ${count(matching.length)} of ${plural(ranking.length, "trial")} that match.`,
      sweep.unread && `Reading ${plural(sweep.unread, "more trial")}…`,
      sweep.left_out &&
        `Left out of this page: ${plural(sweep.left_out, "trial")}. It has the best, the first failures and an even sample; trialyard results --csv has all.`,
    ),
  );
  fill(
    byId("legend"),
    [...colours].map(([number, shade]) =>
      button(
        "pin",
        number,
        { "data-key": number, "aria-pressed": String(pinned.includes(number)) },
        swatch(shade),
        trialId(number),
      ),
    ),
    colours.size && note("Click a curve, a dot or a row to pin its trial."),
  );
}
