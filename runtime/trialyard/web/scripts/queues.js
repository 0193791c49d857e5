// What each queue holds, against its guarantee and its limit.

function queueRow({ name, used, borrowed, guarantee, limit, capacity }) {
  const whole = Math.max(capacity, used, guarantee ?? 0, limit ?? 0);
  const bar = gauge(
    [
      ["#5b7fb8", used - borrowed],
      ["#5b7fb877", borrowed],
    ],
    whole,
  );
  const facts = borrowed ? [`${amount(name, borrowed)} borrowed`] : [];
  for (const [kind, value] of Object.entries({ guarantee, limit })) {
    if (value === null) continue;
    bar.appendChild(html("i", `notch ${kind}`)).style.left = `${whole ? (100 * value) / whole : 0}%`;
    facts.push(`${kind} ${amount(name, value)}`);
  }
  return [note(name), html("div", "", bar, facts.length && note(facts.join(" · "))), note(amount(name, used))];
}

function drawQueues({ queues }) {
  fill(
    byId("queues"),
    queues.map(({ name, weight, waiting, resources }) =>
      html(
        "div",
        "queue",
        html(
          "div",
          "",
          html("b", "", name),
          weight !== 1 && note(` · weight ${weight}`),
          waiting && html("small", "waiting", ` · ${plural(waiting, "job")} in line`),
          !resources.length && note(" · holds nothing"),
        ),
        resources.flatMap(queueRow),
      ),
    ),
  );
}
