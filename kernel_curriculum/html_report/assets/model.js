// The data that view_model.py embeds in the page, and the properties that are derived from it.

const CATEGORIES = ["sound", "defective", "broken", "unverified"];
const viewModel = JSON.parse(getElement("data").textContent);
getElement("data").remove();

const tasksById = new Map();
for (const task of viewModel.tasks) {
  task.program = viewModel.programs[task.programIndex];
  task.config = viewModel.configs[task.configIndex];
  // The JSON omits empty lists.
  for (const field of ["ops", "defects", "notes", "patches"]) task[field] ??= [];
  for (const field of ["operators", "annotations"]) task.program[field] ??= [];
  task.findingCodes = [...task.defects, ...task.notes].map((finding) => finding.code);
  task.isPartlyChecked = task.findingCodes.includes("partly-checked");
  task.isRepaired = task.patches.some((patch) => patch.diff);
  if (!tasksById.has(task.id)) tasksById.set(task.id, []);
  tasksById.get(task.id).push(task);
}

const hasOpLabels = viewModel.tasks.some((task) => task.ops.length);
const hasAudits = viewModel.programs.some((program) => program.bounds);
const hasRepairs = viewModel.tasks.some((task) => task.isRepaired);
const defectCodes = new Set(viewModel.tasks.flatMap((task) => task.defects.map((defect) => defect.code)));

const getOperators = (task) => (hasOpLabels ? task.ops : task.program.operators);

function getResultLabel({ status, category }) {
  if (status === "ok") return category === "unverified" ? "partly checked" : category;
  return status === "missing" ? category : status;
}

// The two ways in which a tolerance fails a task. `applies` takes the task's `program.bounds`.
const FAILURE_DIRECTIONS = {
  "too-strict": { label: "A correct answer can fail", applies: ([low], tolerance) => tolerance < low },
  "too-loose": { label: "A wrong answer can pass", applies: ([, high], tolerance) => tolerance >= high },
};
const getFailureDirections = ({ program: { bounds } }, tolerance) =>
  bounds ? Object.keys(FAILURE_DIRECTIONS).filter((direction) => FAILURE_DIRECTIONS[direction].applies(bounds, tolerance)) : [];

// The x values of the tolerance chart, in ascending order.
const PLOT_TOLERANCES = [...new Set([...[5, 4, 3, 2].flatMap((power) => [1, 2, 5].map((digit) => +`${digit}e-${power}`)), 0.1, viewModel.tolerance])]
  .filter(Boolean)
  .sort((a, b) => a - b);
