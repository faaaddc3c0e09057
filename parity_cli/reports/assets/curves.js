// Both runs overlaid, and beside them their gap against the allowed band.

const CHART_HEIGHT = 270;
let chartGroups = 0;

widgets.curves = (host, { curves, total }) => {
  if (!curves.length) return;
  const panes = [element("div"), element("div")];
  const caption = element("p", { className: "quiet" });
  const tabs = curves.map((curve) =>
    element("button", { className: curve.verdict.toLowerCase(), onclick: () => show(curve) }, curve.name),
  );
  let charts = [];
  let shown;

  function show(curve) {
    shown = curve;
    tabs.forEach((tab, index) => (tab.ariaPressed = curves[index] === curve));
    charts.forEach((chart) => chart.destroy());
    const group = `curves-${chartGroups++}`; // its charts share the cursor and the zoom
    charts = [valueChart(curve, panes[0], group), gapChart(curve, panes[1], group)];
    caption.textContent = curveCaption(curve, total - curves.length);
  }

  host.append(
    element("div", { className: "tabs" }, ...tabs),
    element("div", { className: "charts" }, ...panes),
    caption,
  );
  show(curves[0]);
  new ResizeObserver(() => {
    const width = panes[0].clientWidth;
    if (width) charts.forEach((chart) => chart.setSize({ width, height: CHART_HEIGHT }));
  }).observe(host);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => show(shown));
};

function curveCaption(curve, curvesLeftOut) {
  const notFinite = curve.steps.find((_, index) =>
    [curve.baseline[index], curve.candidate[index]].some((value) => typeof value === "string"),
  );
  return [
    curve.firstFailure !== null && `The vertical line is the first failure, step ${curve.firstFailure}.`,
    notFinite !== undefined && `Values that are not finite, first at step ${notFinite}, are not drawn.`,
    curve.steps.length < curve.points &&
      `Thinned from ${formatCount(curve.points)} steps, keeping the extremes.`,
    curvesLeftOut > 0 && `${formatCount(curvesLeftOut)} more curves are left out.`,
    "Drag to zoom, double-click to zoom out.",
  ]
    .filter(Boolean)
    .join(" ");
}

function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}

/** The legend shows the recorded value, not the one that was transformed for drawing. */
function series(label, recorded, style) {
  return { label, value: (_chart, _drawn, _series, index) => recorded[index] ?? "–", ...style };
}

function valueChart(curve, pane, group) {
  const drawable = (values) => values.map((value) => (Number.isFinite(value) ? value : null));
  return chart(curve, pane, group, {
    title: curve.name,
    lines: [
      series("baseline", curve.baseline, { stroke: colour("baseline"), width: 2 }),
      series("candidate", curve.candidate, { stroke: colour("candidate"), width: 2, dash: [6, 4] }),
    ],
    data: [drawable(curve.baseline), drawable(curve.candidate)],
    axis: { values: (_chart, ticks) => ticks.map((tick) => formatNumber(tick, 6)) },
  });
}

/** Gaps span many decades, so their logarithm is drawn, with zero a decade below the least. */
function gapChart(curve, pane, group) {
  const decades = [...curve.gap, ...curve.allowed].filter((value) => value > 0).map(Math.log10);
  const floor = decades.length ? Math.floor(Math.min(...decades)) - 1 : 0;
  const top = decades.length ? Math.floor(Math.max(...decades)) + 1 : 1;
  const drawable = (values) =>
    values.map((value) => (Number.isFinite(value) ? Math.max(Math.log10(value), floor) : null));
  const stride = Math.ceil((top - floor) / 6);
  const ticks = [];
  for (let tick = floor; tick <= (decades.length ? top : floor); tick += stride) ticks.push(tick);
  const exact = curve.allowed.every((value) => value === 0);
  const band = { stroke: colour("baseline"), fill: colour("band"), fillTo: floor, points: { show: false } };
  return chart(curve, pane, group, {
    title: !["step", "row"].includes(curve.axis) ? "mean gap" : exact ? "gap (the limit is equality)" : "gap, and the allowed band",
    lines: [
      series("allowed", curve.allowed, band),
      series("gap", curve.gap, { stroke: colour("text"), width: 1.5 }),
    ],
    data: [drawable(curve.allowed), drawable(curve.gap)],
    scale: { range: [floor - (top - floor) / 50, top] },
    axis: {
      splits: () => ticks,
      values: () => ticks.map((tick) => (tick === floor ? "0" : `1e${tick}`)),
    },
  });
}

function chart(curve, pane, group, { title, lines, data, scale = {}, axis }) {
  const rule = { stroke: colour("rule"), width: 1 };
  const look = { stroke: colour("quiet"), grid: rule, ticks: rule };
  const wholeSteps = (_chart, ticks) => ticks.map((t) => (Number.isInteger(t) ? formatCount(t) : ""));
  const options = {
    title,
    width: pane.clientWidth,
    height: CHART_HEIGHT,
    padding: [10, 34, 0, 0],
    scales: { x: { time: false }, y: scale },
    series: [series(curve.axis, curve.steps), ...lines],
    axes: [
      { ...look, size: 32, space: 80, values: wholeSteps },
      { ...look, size: 68, ...axis },
    ],
    cursor: { y: false, sync: { key: group } },
    hooks: { draw: [(drawn) => markStep(drawn, curve.firstFailure)] },
  };
  return new uPlot(options, [curve.steps, ...data], pane);
}

function markStep({ ctx, bbox, scales, valToPos }, step) {
  if (step === null || step < scales.x.min || step > scales.x.max) return;
  ctx.save();
  ctx.fillStyle = colour("fail");
  ctx.fillRect(valToPos(step, "x", true) - 1, bbox.top, 2, bbox.height);
  ctx.restore();
}
