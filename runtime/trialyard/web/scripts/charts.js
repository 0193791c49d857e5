// ECharts in the page's colours. A chart is drawn only while it is in view, so a page may have hundreds.

const DARK = matchMedia("(prefers-color-scheme: dark)");
const charts = new Map();

// ECharts needs real colours, and not the names of variables.
function colour(name) {
  const probe = document.body.appendChild(html("i", ""));
  probe.style.color = `var(--${name})`;
  const found = getComputedStyle(probe).color;
  probe.remove();
  return found;
}
const readTheme = () =>
  Object.fromEntries(["text", "muted", "line", "card", "faint", "alarm"].map((name) => [name, colour(name)]));
let theme = readTheme();

function axis(type, more = {}) {
  const lineStyle = { color: theme.line };
  const axisLabel = {
    color: theme.muted,
    fontSize: 11,
    hideOverlap: true,
    ...(type !== "time" && { formatter: rounded }),
    ...more.axisLabel,
  };
  return {
    type,
    scale: true,
    axisLine: { onZero: false, lineStyle },
    axisTick: { show: false },
    splitLine: { lineStyle },
    nameLocation: "middle",
    nameGap: 24,
    nameTextStyle: { color: theme.muted, fontSize: 11 },
    ...more,
    axisLabel,
  };
}

// `lines` gives the lines of a tooltip. They go in as an element, since ECharts would take a string for markup.
const tooltip = (lines, more) => ({
  confine: true,
  transitionDuration: 0,
  backgroundColor: theme.card,
  borderColor: theme.line,
  padding: 6,
  textStyle: { color: theme.text, fontSize: 12 },
  formatter: (point) =>
    html(
      "div",
      "tooltip",
      lines(point).map((line) => html("div", "", line)),
    ),
  ...more,
});

// `options` is called only if the chart is in view. Calling again with the same `version` draws nothing.
function drawChart(element, version, options, onClick) {
  if (!charts.has(element)) {
    charts.set(element, {});
    chartsInView.observe(element);
    chartSizes.observe(element);
  }
  Object.assign(charts.get(element), { version, options, onClick });
  paint(element);
}

function paint(element) {
  const chart = charts.get(element);
  if (!chart?.isInView || chart.painted === chart.version) return;
  if (!chart.instance) {
    chart.instance = echarts.init(element, null, { renderer: "svg" });
    chart.instance.on("click", (point) => chart.onClick?.(point));
  }
  chart.painted = chart.version;
  const zoom = { dataZoom: { filterMode: "none", title: { zoom: "Drag to zoom", back: "Zoom back" } } };
  // Merged, so that the reader's zoom outlasts new data.
  chart.instance.setOption(
    {
      animation: false,
      grid: { left: 4, right: 14, top: 26, bottom: 4, outerBoundsMode: "same", outerBoundsContain: "all" },
      toolbox: {
        right: 4,
        top: 0,
        itemSize: 12,
        padding: 2,
        feature: zoom,
        iconStyle: { borderColor: theme.muted },
        emphasis: { iconStyle: { textPosition: "left" } },
      },
      ...chart.options(),
    },
    { replaceMerge: ["series"] },
  );
}

const chartsInView = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (charts.has(target)) charts.get(target).isInView = isIntersecting;
      paint(target);
    }
  },
  { rootMargin: "100px" },
);

const chartSizes = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) if (contentRect.width) charts.get(target)?.instance?.resize();
});

DARK.addEventListener("change", () => {
  theme = readTheme();
  for (const [element, chart] of charts) {
    chart.painted = null;
    paint(element);
  }
});

// Each plot has a `title`, `notes` on what it leaves out, and the arguments of `drawChart`.
function drawPlots(parent, plots) {
  fill(
    parent,
    plots.map(({ title, notes }) =>
      html(
        "figure",
        { "data-key": title },
        html("figcaption", "", title),
        html("div", { class: "chart", "data-own": true, role: "img", "aria-label": title }),
        note(sentences(notes)),
      ),
    ),
  );
  for (const [element, { instance }] of charts) {
    if (element.isConnected) continue;
    instance?.dispose();
    for (const observer of [chartsInView, chartSizes]) observer.unobserve(element);
    charts.delete(element);
  }
  plots.forEach(({ version, options, onClick, height }, index) => {
    const element = parent.children[index].querySelector(".chart");
    element.style.height = height ? `${height}px` : "";
    drawChart(element, version, options, onClick);
  });
}
