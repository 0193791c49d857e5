// The speed-up curves of a job's elastic trials, if it names a progress_metric.

function drawSizes({ sizes, sizes_left_out: leftOut, progress_metric: metric }, trialName) {
  const shown = sizes.filter(({ trial }) => !trialName || trialId(trial) === trialName);
  byId("sizes").hidden = !shown.length;
  fill(
    byId("sizes-note"),
    sentences(
      `Progress in ${metric} a second. Dots are measured, and the line is what the scheduler expects.`,
      !trialName && leftOut && `Left out: ${plural(leftOut, "smaller trial")}.`,
    ),
  );
  drawPlots(
    byId("size-plots"),
    shown.map((each) => sizePlot(each, metric)),
  );
}

const sizePlot = ({ trial, size, unit, reason, measured, fitted, restart_seconds: restartSeconds }, metric) => ({
  title: `${trialId(trial)} has ${plural(size, unit)}`,
  notes: [reason, measured.length && `A resize costs ${restartSeconds.toFixed(1)} s.`],
  height: 180,
  version: JSON.stringify([trial, size, measured]),
  options: () => ({
    xAxis: axis("value", { name: `${unit}s`, minInterval: 1, min: 0 }),
    yAxis: axis("value", { min: 0 }),
    tooltip: tooltip(({ value }) => [plural(value[0], unit), `${rounded(value[1])} ${metric} a second`]),
    series: [
      { type: "line", data: fitted, color: theme.faint, showSymbol: false, silent: true },
      {
        type: "scatter",
        color: PALETTE[0],
        data: measured.map((value) => ({ value, symbolSize: value[0] === size ? 13 : 7 })),
      },
    ],
  }),
});
