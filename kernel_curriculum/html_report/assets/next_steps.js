// The commands that fix a task or all tasks. A step is a text, followed by the command that it introduces.

// The page contains no local path, so a command names a source that is not a curriculum by these placeholders.
const SOURCE_ARGUMENTS = viewModel.isCurriculum ? "" : " SOURCE -o RECORDS";
const COMMAND_CONTEXT = viewModel.isCurriculum
  ? "Run commands in the curriculum's directory."
  : "In commands, SOURCE is the task set and RECORDS is its records file.";
const DEFAULT_DEVICE_FLAG = Object.keys(viewModel.taskCountsByHardware)[0] === "cpu" ? "--cpu" : "--gpu";

const formatToleranceOption = (tolerance) => (tolerance === viewModel.defaultTolerance ? "" : ` --tolerance ${formatTolerance(tolerance)}`);

// A pasted control character could reach the terminal whatever its quotes, so such an id becomes a placeholder.
function formatTaskOption({ id }) {
  if (/\p{C}/u.test(id)) return " --task TASK_ID";
  return ` --task ${/^\w[\w./:-]*$/.test(id) ? id : `'${id.replaceAll("'", "'\\''")}'`}`;
}

// `task` is null for a command that applies to all tasks.
function formatCommandOptions(task, tolerance) {
  const hardware = task?.status === "skipped" ? "gpu" : task?.program.hardware;
  const deviceFlag = hardware ? (hardware === "cpu" ? "--cpu" : "--gpu") : DEFAULT_DEVICE_FLAG;
  return `${deviceFlag}${task ? formatTaskOption(task) : ""}${formatToleranceOption(tolerance)}`;
}

const formatVerifyCommand = (task, tolerance = viewModel.tolerance) => `kcur verify${SOURCE_ARGUMENTS} ${formatCommandOptions(task, tolerance)}`;
const formatSelectCommand = () => `kcur select SOURCE --verified RECORDS --name train${formatToleranceOption(viewModel.tolerance)}`;

// Any other source must first become a curriculum, and is then repaired as a whole.
function formatRepairCommand(task) {
  if (viewModel.isCurriculum) return `kcur repair ${formatCommandOptions(task, viewModel.tolerance)}`;
  return `${formatSelectCommand()} --keep-repairable && kcur repair ${formatCommandOptions(null, viewModel.tolerance)}`;
}

function formatPatchCommand(task, options) {
  const isIdAmbiguous = tasksById.get(task.id).some(({ program }) => program !== task.program);
  return `kcur patch${formatTaskOption(task)}${isIdAmbiguous ? ` --config ${task.config}` : ""} ${options}`;
}

const formatReason = (task) => task.defects.map((defect) => defect.code).join(", ") || task.status;
const formatDropCommand = (task) => formatPatchCommand(task, `--drop --reason '${formatReason(task)}'`);

function getManualSteps(task) {
  if (!viewModel.isCurriculum) return [["Leave it out. kcur select keeps no broken or defective task:", formatSelectCommand()]];
  return [
    ["Edit it yourself. Save its code with the first command, and record your edit with the second:", formatPatchCommand(task, "--show > fix.py")],
    [null, formatPatchCommand(task, `fix.py --reason 'Fix ${formatReason(task)}'`)],
    ["Or drop it:", formatDropCommand(task)],
  ];
}

function getToleranceStep(task) {
  const { suggestedTolerance } = task.program;
  const text = `A tolerance of ${formatTolerance(suggestedTolerance)} is inside its safe range, so you can grade it unchanged at that tolerance. To confirm:`;
  return [text, formatVerifyCommand(task, suggestedTolerance)];
}

function getTaskSteps(task) {
  const { repairObstacle, suggestedTolerance } = task.program;
  const toleranceSteps = suggestedTolerance ? [getToleranceStep(task)] : [];
  if (task.category === "sound") return toleranceSteps;
  if (repairObstacle) return [[`kcur repair cannot fix this task, because ${repairObstacle}.`, null], ...toleranceSteps, ...getManualSteps(task)];
  if (task.category === "defective") {
    const text = "Repair it. kcur searches for inputs and initial weights that remove the defect, and verifies the result:";
    const dropSteps = viewModel.isCurriculum ? [["If the search finds none, drop it:", formatDropCommand(task)]] : [];
    return [[text, formatRepairCommand(task)], ...dropSteps, ...toleranceSteps];
  }
  const verifyCommand = formatVerifyCommand(task);
  const retryStep = {
    missing: ["Verify it:", verifyCommand],
    stale: ["Verify its current code:", verifyCommand],
    ok: task.program.isOutdated
      ? ["Verify it again to add the missing checks:", verifyCommand]
      : ["Verify it again. The missing checks may need more memory or a longer --timeout:", `${verifyCommand} --rerun`],
    skipped: ["Verify it on a machine that has what it needs:", `${verifyCommand} --rerun`],
    timeout: ["Verify it with a longer time limit:", `${verifyCommand} --timeout ${2 * task.program.timeoutSeconds}`],
    oom: ["Verify it on a device with more memory:", `${verifyCommand} --rerun`],
  }[task.status];
  return [retryStep, ...(task.category === "broken" ? getManualSteps(task) : [])].filter(Boolean);
}

// Returns the step that helps the most tasks, or null. Its command applies to all configs, so its counts do too.
function getOverallStep() {
  const countTasks = (predicate) => viewModel.tasks.filter((task) => !task.isInPreviousConfig && predicate(task)).length;
  const unverifiedCount = countTasks((task) => ["missing", "stale"].includes(task.status) || task.program.isOutdated);
  const defectiveCount = countTasks((task) => task.category === "defective");
  const repairableCount = countTasks((task) => task.category === "defective" && !task.program.repairObstacle);
  if (repairableCount && repairableCount >= unverifiedCount) {
    const countPrefix = repairableCount < defectiveCount ? `${formatInteger(repairableCount)} of the ` : "";
    return [`Try to repair ${countPrefix}${formatCount(defectiveCount, "defective task")}:`, formatRepairCommand(null)];
  }
  if (unverifiedCount) return [`Verify ${formatCount(unverifiedCount, "task")} without a current record:`, formatVerifyCommand(null)];
  if (!defectiveCount) return null;
  return ["Drop the tasks that cannot be repaired:", viewModel.isCurriculum ? `${formatRepairCommand(null)} --drop-unrepaired` : formatSelectCommand()];
}

function createCommand(command) {
  const code = createHtml("code", {}, command);
  // The text is also selected, so it can be copied by keyboard where the browser denies clipboard access.
  const copyCommand = ({ currentTarget: button }) => {
    getSelection().selectAllChildren(code);
    navigator.clipboard?.writeText(command).then(
      () => (button.textContent = "Copied"),
      () => (button.textContent = "Selected"),
    );
  };
  return createHtml("div", { class: "command" }, code, createHtml("button", { class: "link", onclick: copyCommand }, "Copy"));
}

function createSteps(steps) {
  return [
    steps.map(([text, command]) => [text && createHtml("p", {}, text), command && createCommand(command)]),
    createHtml("p", { class: "muted context" }, COMMAND_CONTEXT),
  ];
}

function renderOverallStep() {
  const step = getOverallStep();
  getElement("next-step").hidden = !step;
  setContent("next-step", step && createSteps([step]));
}
