// A sweep's errors, a group for each cause.

const LINKS_FOR_ERROR = 12;

actions.error = (key) => {
  view.set({ error: key, status: "", page: "" });
  if (key) byId("table").scrollIntoView();
};

function drawErrors({ sweep, ranking, source }) {
  const { errors, errors_left_out: leftOut, counts } = sweep;
  byId("errors").hidden = !errors.length;
  fill(
    byId("errors-note"),
    sentences(
      `${plural(counts.failed ?? 0, "trial")} failed.`,
      leftOut && `Left out: the rarest causes, of ${plural(leftOut, "trial")}.`,
    ),
  );
  fill(
    byId("error-groups"),
    errors.map(
      ({ key, heading: cause, place, count: size, messages, different_messages: different, example, text }) => {
        const numbers = ranking
          .filter((trial) => trial.error === key)
          .map(({ number }) => number)
          .slice(0, LINKS_FOR_ERROR);
        return html(
          "div",
          { class: "error-group", "data-key": key },
          html(
            "details",
            "",
            html(
              "summary",
              "",
              html("b", "failed", `${plural(size, "trial")}: `),
              cause,
              place && note(` in ${place}`),
              different > 1 && note(` · ${count(different)} different messages`),
            ),
            different > 1 &&
              html(
                "ul",
                "muted",
                messages.map(([message, times]) => html("li", "", `${message} (${count(times)})`)),
                different > messages.length && html("li", "", `and ${count(different - messages.length)} more`),
              ),
            note(`As ${trialId(example)} had it:`),
            html("pre", "", text),
          ),
          html(
            "p",
            "links",
            numbers.map((number) => link(source.trialHref(number), trialId(number))),
            button("error", key, {}, size > numbers.length ? `All ${count(size)} in the table` : "In the table"),
          ),
        );
      },
    ),
  );
}
