// The totals and the nodes.

const MANY_NODES = 40;
const coloured = (holders) => holders.map(([job, part]) => [colourOf(job), part]);
const reserved = (holders) => sum(holders.map(([, part]) => part));
const idleGpus = (node) => node.gpus.filter((gpu) => gpu.idle).length;

function drawTotals({ totals, custom_totals: custom, nodes }) {
  const cards = [...totals, ...custom].map(({ name, capacity, reserved, outside, used }) => {
    const idle = name === "GPU" ? sum(nodes.map(idleGpus)) : 0;
    const parts = [
      ["#5b7fb8", reserved],
      [colourOf(OUTSIDE), outside],
    ];
    const use = used === null ? "use is not measured" : `${amount(name, used)} in use`;
    return html(
      "section",
      "",
      html("b", "", outOf(name, reserved, capacity)),
      ` ${name} reserved`,
      gauge(parts, capacity, used === null ? null : (100 * used) / capacity),
      html(
        "small",
        "",
        use,
        outside && ` · ${amount(name, outside)} held outside leases`,
        idle && html("span", "failed", ` · ${count(idle)} reserved but idle`),
      ),
    );
  });
  fill(byId("totals"), cards);
}

function nodeGauge(what, holders, whole, used, names) {
  const element = gauge(coloured(holders), whole, used);
  const held = holders.map(([job, part]) => `${names[job]}: ${amount(what, part)}`);
  element.title = [
    whole === 1 ? what : `${what}: ${amount(what, whole)} in all`,
    ...(held.length ? held : ["free"]),
    used === null ? "use is not measured" : `${used}% in use`,
  ].join("\n");
  return element;
}

function gpuGauge(gpu, names) {
  const element = nodeGauge(sentences(`GPU ${gpu.id}`, gpu.model), gpu.holders, 1, gpu.used, names);
  if (gpu.problem) element.classList.add("faulty");
  if (gpu.idle) {
    element.classList.add("idle");
    element.title += `\nreserved, but idle for ${gpu.idle} s`;
  }
  return element;
}

function gpuModels({ gpus }) {
  const kinds = Map.groupBy(
    gpus.filter((gpu) => gpu.model),
    (gpu) => sentences(gpu.model, gpu.memory_bytes && `(${bytes(gpu.memory_bytes)})`),
  );
  return [...kinds].map(([kind, alike]) => `${alike.length} × ${kind}`).join(", ");
}

const problemsOf = (node) =>
  [
    node.problem && `Gets no work: ${node.problem}`,
    node.driver_problem,
    ...node.gpus.map((gpu) => gpu.problem && `GPU ${gpu.id} ${gpu.problem}`),
  ].filter(Boolean);

function nodeCard(node, names, many) {
  const state = node.state === "alive" ? "" : html("span", node.state, ` ${node.state}`);
  const name = html("div", "name", html("b", "", node.name), state, html("small", "", ` ${node.labels}`));
  name.title = `${node.name} ${node.labels}`;
  const card = html("div", node.state === "dead" ? "node dead" : "node", name);
  for (const problem of problemsOf(node))
    card.append(html("div", { class: "problem failed", title: problem }, many ? "problem" : problem));
  if (!many && gpuModels(node)) card.append(html("div", "detail muted", gpuModels(node)));
  const row = (label, bar, text) =>
    card.append(...(many ? [bar] : [html("small", "", label), bar, html("small", "", text)]));
  if (node.gpus.length) {
    const bars = html("div", "gpus", ...node.gpus.map((gpu) => gpuGauge(gpu, names)));
    row("GPU", bars, outOf("GPU", sum(node.gpus.map((gpu) => reserved(gpu.holders))), node.gpus.length));
  }
  for (const [what, label] of many
    ? [["CPU", "CPU"]]
    : [
        ["CPU", "CPU"],
        ["memory", "RAM"],
      ]) {
    if (!node[what]) continue;
    const { holders, total, used } = node[what];
    const bar = nodeGauge(what, holders, total, used, names);
    if (what === "CPU" && !many && total <= 48) {
      bar.classList.add("ruled");
      bar.style.setProperty("--count", total);
    }
    row(label, bar, outOf(what, reserved(holders), total));
  }
  for (const { name: what, total, holders } of many ? [] : node.custom) {
    row(what, nodeGauge(what, holders, total, null, names), outOf(what, reserved(holders), total));
    if (holders.length)
      card.append(
        html(
          "div",
          "detail muted",
          `held by ${holders.map(([job, part]) => `${names[job]} (${count(part)})`).join(", ")}`,
        ),
      );
  }
  return card;
}

function matches(node, names, wanted) {
  const jobs = [...node.gpus, node.CPU, node.memory, ...node.custom]
    .flatMap((each) => each?.holders ?? [])
    .map(([job]) => names[job]);
  return [
    node.name,
    node.state,
    ...problemsOf(node).map((text) => `problem ${text}`),
    node.labels,
    gpuModels(node),
    ...node.custom.map(({ name }) => name),
    ...jobs,
  ].some((text) => text.toLowerCase().includes(wanted));
}

// Only the cards that are in view are drawn again, so an update costs a screenful however many nodes there are.
const nodeCards = new Map();
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    target.inView = isIntersecting;
    if (isIntersecting) target.redraw();
  }
});

function drawNodes({ nodes, names }) {
  const wanted = view.get("nodes").trim().toLowerCase(),
    onlyIdle = view.get("idle");
  const shown = nodes.filter((node) => (!onlyIdle || idleGpus(node)) && (!wanted || matches(node, names, wanted)));
  const many = shown.length > MANY_NODES,
    box = byId("nodes"),
    resized = many !== box.classList.contains("many");
  box.classList.toggle("many", many);
  const cards = shown.map((node) => {
    const isNew = !nodeCards.has(node.name),
      card = nodeCards.get(node.name) ?? html("div");
    card.redraw = () => {
      const fresh = nodeCard(node, names, many);
      card.className = fresh.className;
      fill(card, [...fresh.children]);
    };
    if (isNew) watcher.observe(card);
    if (isNew || resized || !many || card.inView) card.redraw();
    return [node.name, card];
  });
  const kept = new Map(cards);
  for (const [name, card] of nodeCards) if (!kept.has(name)) watcher.unobserve(card);
  nodeCards.clear();
  for (const [name, card] of cards) nodeCards.set(name, card);
  if (!cards.length) box.replaceChildren(html("small", "", "No node to show."));
  else if (box.children.length !== cards.length || cards.some(([, card], index) => box.children[index] !== card)) {
    box.replaceChildren(...kept.values());
  }
}
