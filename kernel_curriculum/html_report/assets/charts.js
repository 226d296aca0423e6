// The charts: failures against tolerance, and time against FLOPs.

const PLOT_PADDING = { left: 48, right: 16, top: 8, bottom: 22 };
const MAX_POINTER_DISTANCE = 10;

// Maps the powers of ten that enclose `values` to a pixel range, with ticks about `tickSpacing` pixels apart or more.
function createLogScale(values, startPixel, endPixel, tickSpacing) {
  const minExponent = Math.floor(Math.log10(values.reduce((a, b) => Math.min(a, b))));
  const maxExponent = Math.max(minExponent + 1, Math.ceil(Math.log10(values.reduce((a, b) => Math.max(a, b)))));
  const decadeCount = maxExponent - minExponent;
  const toPixel = (value) => startPixel + ((endPixel - startPixel) * (Math.log10(value) - minExponent)) / decadeCount;
  const tickStep = Math.ceil((decadeCount * tickSpacing) / Math.max(tickSpacing, Math.abs(endPixel - startPixel)));
  const ticks = [];
  for (let exponent = minExponent; exponent <= maxExponent; exponent += tickStep) ticks.push(+`1e${exponent}`);
  return { toPixel, ticks };
}

function createPlotArea(id) {
  const { clientWidth: width, clientHeight: height } = getElement(id);
  const { left, top } = PLOT_PADDING;
  const [right, bottom] = [width - PLOT_PADDING.right, height - PLOT_PADDING.bottom];
  const createXTick = (x, label) => [
    createSvg("line", { x1: x, x2: x, y1: top, y2: bottom }),
    createSvg("text", { x, y: bottom + 16, "text-anchor": "middle" }, label),
  ];
  const createYTick = (y, label) => [
    createSvg("line", { x1: left, x2: right, y1: y, y2: y }),
    createSvg("text", { x: left - 8, y: y + 4, "text-anchor": "end" }, label),
  ];
  return { width, height, left, right, top, bottom, createXTick, createYTick };
}

function renderTimingChart(tasks) {
  const timedTasks = tasks.filter(({ program }) => program.eagerUs > 0 && program.flops != null);
  const scope = timedTasks.length ? `, for ${formatCount(timedTasks.length, "task")} on ${formatHardware(viewModel.timingHardware)}` : "";
  setContent("timings-caption", `One eager forward pass${scope}`);
  const categories = CATEGORIES.filter((category) => timedTasks.some((task) => task.category === category));
  setContent("timings-legend", categories.map((category) => createHtml("span", { class: `dot ${category}` }, category)));
  if (!timedTasks.length) return setContent("timings", createPlaceholder("None of these tasks has been timed."));

  const area = createPlotArea("timings");
  // A log axis cannot show zero, so tasks with no counted FLOPs are spread across a separate band.
  const nonzeroFlops = timedTasks.map(({ program }) => program.flops).filter(Boolean);
  const zeroBandWidth = nonzeroFlops.length < timedTasks.length ? 64 : 0;
  const xScale = createLogScale(nonzeroFlops.length ? nonzeroFlops : [1], area.left + zeroBandWidth, area.right, 52);
  const yScale = createLogScale(timedTasks.map(({ program }) => program.eagerUs), area.bottom, area.top, 26);
  const points = timedTasks.map((task, index) => ({
    task,
    x: task.program.flops ? xScale.toPixel(task.program.flops) : area.left + 6 + 36 * ((index * 0.618034) % 1),
    y: yScale.toPixel(task.program.eagerUs),
  }));
  const findNearestTask = ({ offsetX, offsetY }) => {
    let [nearestTask, minDistance] = [null, MAX_POINTER_DISTANCE];
    for (const point of points) {
      const distance = Math.hypot(point.x - offsetX, point.y - offsetY);
      if (distance < minDistance) [nearestTask, minDistance] = [point.task, distance];
    }
    return nearestTask;
  };
  const canvas = createHtml("canvas", {
    width: area.width * devicePixelRatio,
    height: area.height * devicePixelRatio,
    role: "img",
    "aria-label": "A scatter plot of each task's time against its FLOPs. The table lists the same values.",
    onpointermove(event) {
      const task = findNearestTask(event);
      canvas.style.cursor = task ? "pointer" : "";
      updateTooltip(event, task && `${task.id}\n${formatDuration(task.program.eagerUs)}, ${formatQuantity(task.program.flops)} FLOPs`);
    },
    onpointerleave: hideTooltip,
    onclick: (event) => findNearestTask(event) && openTask(findNearestTask(event)),
  });
  const axes = [
    ...xScale.ticks.flatMap((tick) => area.createXTick(xScale.toPixel(tick), formatQuantity(tick))),
    ...yScale.ticks.flatMap((tick) => area.createYTick(yScale.toPixel(tick), formatDuration(tick))),
    zeroBandWidth ? area.createXTick(area.left + 24, "0")[1] : null,
  ];
  setContent("timings", createSvg("svg", { "aria-hidden": true }, axes), canvas);

  const context = canvas.getContext("2d");
  const radius = points.length > 1000 ? 1.7 : 3.2;
  context.scale(devicePixelRatio, devicePixelRatio);
  context.globalAlpha = points.length > 1000 ? 0.55 : 0.8;
  for (const category of categories) {
    context.fillStyle = getComputedStyle(canvas).getPropertyValue(`--${category}`);
    for (const point of points.filter(({ task }) => task.category === category)) {
      context.beginPath();
      context.arc(point.x, point.y, radius, 0, 2 * Math.PI);
      context.fill();
    }
  }
}

// Returns the number of `auditedTasks` that `tolerance` fails in each direction, and in either.
function countFailures(auditedTasks, tolerance) {
  const counts = {};
  const directions = Object.values(FAILURE_DIRECTIONS);
  const countTasks = (applies) => auditedTasks.reduce((taskCount, { program }) => taskCount + applies(program.bounds, tolerance), 0);
  for (const [direction, { applies }] of Object.entries(FAILURE_DIRECTIONS)) counts[direction] = countTasks(applies);
  counts.either = countTasks((bounds) => directions.some(({ applies }) => applies(bounds, tolerance)));
  return counts;
}

function describeFailures(tolerance, counts) {
  const lines = Object.entries(FAILURE_DIRECTIONS).map(([direction, { label }]) => `${label}: ${formatCount(counts[direction], "task")}`);
  return [`Tolerance ${formatTolerance(tolerance)}`, ...lines, `Either: ${formatCount(counts.either, "task")}`];
}

function selectTolerance(index) {
  const tolerance = PLOT_TOLERANCES[Math.max(0, Math.min(PLOT_TOLERANCES.length - 1, index))];
  updateState({ at: tolerance === viewModel.tolerance ? null : formatTolerance(tolerance) }, "tolerance");
}

// The chart is a slider: a click or an arrow key selects the tolerance whose counts the legend shows.
function connectToleranceChart() {
  getElement("tolerances").addEventListener("keydown", (event) => {
    const offset = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!offset || event.altKey || event.metaKey) return;
    event.preventDefault();
    selectTolerance(PLOT_TOLERANCES.indexOf(getSelectedTolerance()) + offset);
  });
}

function createTolerancePlot(countsByIndex, selectedIndex) {
  const area = createPlotArea("tolerances");
  const maxCount = Math.max(1, ...countsByIndex.map((counts) => counts.either));
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(1, maxCount / 4)));
  const tickStep = [1, 2, 3, 4, 5, 10, 15].map((factor) => factor * magnitude).find((step) => maxCount <= 4 * step);
  const xScale = createLogScale(PLOT_TOLERANCES, area.left, area.right, 52);
  const xPixels = PLOT_TOLERANCES.map(xScale.toPixel);
  const countToPixel = (count) => area.bottom - ((area.bottom - area.top) * count) / (4 * tickStep);
  const getPoints = (series) => countsByIndex.map((counts, index) => `${xPixels[index]},${countToPixel(counts[series])}`).join(" ");
  const createLine = (direction) => [
    createSvg("polyline", { class: direction, points: getPoints(direction) }),
    createSvg("circle", { class: direction, cx: xPixels[selectedIndex], cy: countToPixel(countsByIndex[selectedIndex][direction]), r: 4 }),
  ];
  const findNearestIndex = ({ clientX }) => {
    const pointerX = clientX - getElement("tolerances").getBoundingClientRect().left;
    const distances = xPixels.map((x) => Math.abs(x - pointerX));
    return distances.indexOf(Math.min(...distances));
  };
  const showCounts = (event) => {
    const index = findNearestIndex(event);
    updateTooltip(event, describeFailures(PLOT_TOLERANCES[index], countsByIndex[index]).join("\n"));
  };
  return createSvg(
    "svg",
    { "aria-hidden": true, onpointermove: showCounts, onpointerleave: hideTooltip, onclick: (event) => selectTolerance(findNearestIndex(event)) },
    xScale.ticks.map((tick) => area.createXTick(xScale.toPixel(tick), formatTolerance(tick))),
    [0, 1, 2, 3, 4].map((tick) => area.createYTick(countToPixel(tick * tickStep), formatInteger(tick * tickStep))),
    createSvg("polygon", { class: "either", points: `${xPixels[0]},${area.bottom} ${getPoints("either")} ${xPixels.at(-1)},${area.bottom}` }),
    createSvg("line", { class: "marker", x1: xPixels[selectedIndex], x2: xPixels[selectedIndex], y1: area.top, y2: area.bottom }),
    Object.keys(FAILURE_DIRECTIONS).map(createLine),
  );
}

function describeToleranceChart(auditedTasks, countsByIndex) {
  const tasks = formatCount(auditedTasks.length, "task");
  const partlyCheckedCount = auditedTasks.filter((task) => task.isPartlyChecked).length;
  const minCount = Math.min(...countsByIndex.map((counts) => counts.either));
  const bestTolerances = PLOT_TOLERANCES.filter((_, index) => countsByIndex[index].either === minCount).map(formatTolerance);
  const minimum = bestTolerances.length === 1 ? ` The minimum is at ${bestTolerances[0]}.` : "";
  const caveat = partlyCheckedCount ? ` Counts are lower bounds: ${formatInteger(partlyCheckedCount)} had only some checks.` : "";
  return `Those outside their safe range, among ${tasks}.${minimum}${caveat} Click or use the arrow keys.`;
}

function renderToleranceChart(tasks) {
  const auditedTasks = tasks.filter(({ program }) => program.bounds);
  const countsByIndex = PLOT_TOLERANCES.map((tolerance) => countFailures(auditedTasks, tolerance));
  const tolerance = getSelectedTolerance();
  const selectedIndex = PLOT_TOLERANCES.indexOf(tolerance);
  const counts = countsByIndex[selectedIndex];
  const sliderAttributes = {
    "aria-valuemin": PLOT_TOLERANCES[0],
    "aria-valuemax": PLOT_TOLERANCES.at(-1),
    "aria-valuenow": tolerance,
    "aria-valuetext": describeFailures(tolerance, counts).join(". "),
  };
  populateElement(getElement("tolerances"), sliderAttributes, []);
  setContent("tolerances-caption", describeToleranceChart(auditedTasks, countsByIndex));
  setContent("tolerances", auditedTasks.length ? createTolerancePlot(countsByIndex, selectedIndex) : createPlaceholder("None of these tasks has run."));
  const createCount = (series) => createHtml("b", {}, formatInteger(counts[series]));
  const createLegendButton = ([direction, { label }]) =>
    createFilterButton("tolerance", direction, { class: `dot ${direction}`, title: "List these tasks" }, `${label} `, createCount(direction));
  setContent(
    "tolerances-legend",
    createHtml("b", {}, `At ${formatTolerance(tolerance)}:`),
    Object.entries(FAILURE_DIRECTIONS).map(createLegendButton),
    createHtml("span", { class: "dot either" }, "Either ", createCount("either")),
  );
}
