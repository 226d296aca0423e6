// The panel of the open task: what is wrong, how to fix it, its code and its measurements.

const MIN_TOLERANCE_EXPONENT = -7;
const STATUS_DESCRIPTIONS = {
  missing: "This task has no verification record.",
  stale: "This task's code has changed since it was verified.",
};

const createSection = (title, ...children) => createHtml("section", {}, createHtml("h3", {}, title), children);

// `entries` are [term, description] pairs. A pair without a description is omitted.
function createDescriptionList(entries) {
  const createEntry = ([term, description]) => [createHtml("dt", {}, term), createHtml("dd", {}, description)];
  return createHtml("dl", {}, entries.filter(([, description]) => description).map(createEntry));
}

function createFindingsList(findings, className) {
  const createEntry = ({ code, detail, modes }) => [createChip(code, className), modes.length === 1 ? `${detail} (in ${modes[0]} mode)` : detail];
  return createDescriptionList(findings.map(createEntry));
}

function createLineLinks({ annotations }) {
  const lineNumbers = [...new Set(annotations.map(({ line }) => line).filter(Boolean))].sort((a, b) => a - b);
  const createLink = (line) =>
    createHtml("button", { class: "link", onclick: () => getElement(`line-${line}`)?.scrollIntoView({ block: "center" }) }, `Show line ${line}`);
  return lineNumbers.length > 0 && createHtml("p", { class: "line-links" }, lineNumbers.map(createLink));
}

function createProblemSection(task) {
  const { program } = task;
  if (task.category === "sound") return null;
  if (task.category === "defective") {
    return createSection("What is wrong", createFindingsList(task.defects, "defective"), createLineLinks(program));
  }
  const cause = program.failure ?? STATUS_DESCRIPTIONS[task.status] ?? "No defect was found, but this task did not have every check.";
  return createSection(
    task.category === "broken" ? "Why it failed to run" : "Why it is not verified",
    createDescriptionList([[createChip(getResultLabel(task), task.category), cause]]),
    createLineLinks(program),
  );
}

function createSafeRangeView({ isPartlyChecked, program: { safeRange } }) {
  if (!safeRange) {
    const explanation = isPartlyChecked
      ? "The safe range is unknown, because this task did not have every check."
      : "This task has no safe range: no tolerance separates correct outputs from wrong ones.";
    return createHtml("p", { class: "muted" }, explanation);
  }
  const [{ low, high }, { tolerance }] = [safeRange, viewModel];
  const toPercent = (value) => 100 * Math.max(0, 1 - Math.log10(value) / MIN_TOLERANCE_EXPONENT);
  const getOffsetStyle = (value) => ({ left: `${toPercent(value)}%` });
  const ticks = Array.from({ length: 1 - MIN_TOLERANCE_EXPONENT }, (_, exponent) => +`1e-${exponent}`);
  const description =
    `A safe tolerance is at least ${formatTolerance(low)} and less than ${formatTolerance(high)}. ` +
    `This report's tolerance, ${formatTolerance(tolerance)}, is ${low <= tolerance && tolerance < high ? "inside" : "outside"} that range.`;
  return [
    createHtml("p", {}, description),
    createHtml(
      "div",
      { class: "range", "aria-hidden": true },
      createHtml("i", { style: { ...getOffsetStyle(low), width: `${toPercent(high) - toPercent(low)}%` } }),
      createHtml("b", { style: getOffsetStyle(tolerance) }),
      ticks.map((tick) => createHtml("span", { style: getOffsetStyle(tick) }, formatTolerance(tick))),
    ),
  ];
}

function createMeasurementList(task) {
  const { program } = task;
  const formatTiming = (microseconds) => microseconds != null && `${formatDuration(microseconds)} on ${formatHardware(viewModel.timingHardware)}`;
  const formatMutantCounts = ([testedCount, totalCount]) => `${formatInteger(testedCount)} of ${formatInteger(totalCount)} tested`;
  return createDescriptionList([
    ["Mutants", program.mutantCounts ? formatMutantCounts(program.mutantCounts) : program.bounds && "not tested"],
    ["Ops", task.ops.join(", ")],
    ["Level", task.level],
    ["Inputs", program.inputs],
    ["Outputs", program.outputs],
    ["Traced operators", program.tracedOpCount != null && `${formatCount(program.tracedOpCount, "call")}: ${program.operators.join(", ")}`],
    ["FLOPs", formatQuantity(program.flops)],
    ["Parameters", formatQuantity(program.parameterCount)],
    ["Peak memory", formatBytes(program.peakMemoryBytes)],
    ["Eager", formatTiming(program.eagerUs) || (program.bounds && !viewModel.timingHardware && "not timed (kcur verify --time measures it)")],
    ["torch.compile", formatTiming(program.compiledUs)],
    ["Ran on", formatHardware(program.hardware)],
    ["Verified in", program.onlyMode && `${program.onlyMode} mode only`],
    ["Code SHA-256", program.codeSha256],
  ]);
}

function createDetailHeader(task) {
  const index = listedTasks.indexOf(task);
  const createNavigationButton = (id, label, arrow, offset) => {
    const targetTask = index < 0 ? null : listedTasks[index + offset];
    return createHtml("button", { id, class: "action", "aria-label": label, disabled: targetTask ? null : "", onclick: () => openTask(targetTask) }, arrow);
  };
  const subtitle = `${task.category}, at position ${formatInteger(task.position)} in ${task.config}`;
  return createHtml(
    "header",
    {},
    createHtml("div", {}, createHtml("h2", { id: "detail-title" }, task.id), createHtml("p", { class: `muted dot ${task.category}` }, subtitle)),
    createHtml(
      "nav",
      {},
      createNavigationButton("previous", "Previous task", "←", -1),
      createNavigationButton("next", "Next task", "→", 1),
      createHtml("button", { id: "close", class: "action", autofocus: "", onclick: () => getElement("detail").close() }, "Close"),
    ),
  );
}

function renderDetail(task) {
  const { program } = task;
  const steps = getTaskSteps(task);
  const createPatchView = ({ description, diff }) => [createHtml("p", {}, description), diff && createDiffListing(diff)];
  setContent(
    "detail",
    createDetailHeader(task),
    createHtml(
      "article",
      {},
      createProblemSection(task),
      steps.length > 0 && createSection("Next step", createSteps(steps)),
      task.patches.length > 0 && createSection(task.isRepaired ? "Repair" : "Patch", task.patches.map(createPatchView)),
      createSection("Code", createCodeListing(program.code, program.annotations)),
      program.bounds && createSection("Safe range", createSafeRangeView(task)),
      task.notes.length > 0 && createSection("Notes", createFindingsList(task.notes, "note")),
      createSection("Measurements", createMeasurementList(task)),
    ),
  );
}
