// The task table. Only displayed rows have DOM elements.

const PAGE_SIZE = 100;
const MAX_CHIP_COUNT = 2;
const MIN_VISIBLE_TABLE_HEIGHT = 160;

function createFindingChips(task) {
  const codes = task.findingCodes.slice(0, MAX_CHIP_COUNT);
  const omittedCodes = task.findingCodes.slice(MAX_CHIP_COUNT);
  return [
    codes.map((code) => createChip(code, defectCodes.has(code) ? "defective" : "note")),
    omittedCodes.length > 0 && createHtml("span", { class: "muted", title: omittedCodes.join(", ") }, `+${omittedCodes.length}`),
  ];
}

function formatSafeRange({ isPartlyChecked, program: { safeRange, bounds } }) {
  if (safeRange) return `${formatTolerance(safeRange.low)} to ${formatTolerance(safeRange.high)}`;
  return bounds && (isPartlyChecked ? "unknown" : "none");
}

const getRowButtonId = (task) => `task-${task.configIndex}-${task.position}`;
const createMeasurementColumn = (key, name, field, formatValue) =>
  viewModel.programs.some((program) => program[field] != null) && {
    key,
    name,
    className: "right optional",
    getSortKey: (task) => task.program[field],
    renderCell: (task) => formatValue(task.program[field]),
  };
// A column without `renderCell` displays its sort key. A narrow screen hides the `optional` ones.
const COLUMNS = [
  { key: "position", name: "#", className: "right optional muted", getSortKey: (task) => task.position },
  {
    key: "id",
    name: "Task",
    className: "task-id",
    getSortKey: (task) => task.id,
    renderCell: (task) => createHtml("button", { id: getRowButtonId(task), title: task.id }, task.id),
  },
  {
    key: "result",
    name: "Result",
    getSortKey: (task) => CATEGORIES.indexOf(task.category),
    renderCell: (task) => createHtml("span", { class: `dot ${task.category}` }, getResultLabel(task)),
  },
  {
    key: "findings",
    name: "Findings",
    className: "findings",
    getSortKey: (task) => task.findingCodes.join(" ") || null,
    renderCell: (task) => [task.isRepaired && createChip("repaired", "repaired"), createFindingChips(task)],
  },
  viewModel.configs.length > 1 && { key: "config", name: "Config", className: "optional", getSortKey: (task) => task.config },
  hasOpLabels && { key: "level", name: "Level", className: "optional", getSortKey: (task) => task.level },
  {
    key: "ops",
    name: hasOpLabels ? "Ops" : "Traced operators",
    className: "ops optional",
    getSortKey: (task) => getOperators(task).join(", ") || null,
  },
  hasAudits && { key: "range", name: "Safe range", className: "optional", getSortKey: (task) => task.program.safeRange?.high, renderCell: formatSafeRange },
  createMeasurementColumn("flops", "FLOPs", "flops", formatQuantity),
  createMeasurementColumn("eager", "Eager", "eagerUs", formatDuration),
  createMeasurementColumn("memory", "Memory", "peakMemoryBytes", formatBytes),
].filter(Boolean);

let listedTasks = [];
let displayedRowCount = 0;

// Tasks without a sort key come last in both directions.
function sortTasks(tasks, getSortKey, isDescending) {
  const collator = new Intl.Collator("en", { numeric: true });
  const compareKeys = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b) * (isDescending ? -1 : 1);
  return tasks
    .map((task) => [getSortKey(task), task])
    .sort(([a], [b]) => (a == null || b == null ? (a == null) - (b == null) : compareKeys(a, b)))
    .map(([, task]) => task);
}

// A task whose id is the search text always comes first. Without a sort column, ids that contain the text come next.
function orderTasks(tasks) {
  const column = COLUMNS.find(({ key }) => key === state.sort);
  const sortedTasks = column ? sortTasks(tasks, column.getSortKey, state.order === "descending") : tasks;
  const query = state.q?.trim().toLowerCase();
  const getRank = ({ id }) => (id.toLowerCase() === query ? 0 : !column && id.toLowerCase().includes(query) ? 1 : 2);
  return query ? sortTasks(sortedTasks, getRank, false) : sortedTasks;
}

function createHeaderCell({ key, name, className }) {
  const direction = key === state.sort ? (state.order === "descending" ? "descending" : "ascending") : null;
  const sortByColumn = () => updateState({ sort: key, order: direction === "ascending" ? "descending" : null });
  return createHtml("th", { class: className, "aria-sort": direction }, createHtml("button", { id: `sort-${key}`, onclick: sortByColumn }, name));
}

function displayRows(rowCount) {
  const createCell = (task, { className, getSortKey, renderCell = getSortKey }) =>
    createHtml("td", { class: className }, renderCell(task) ?? createHtml("span", { class: "muted" }, "–"));
  const createRow = (task) => createHtml("tr", { onclick: () => openTask(task) }, COLUMNS.map((column) => createCell(task, column)));
  populateElement(getElement("rows"), {}, listedTasks.slice(displayedRowCount, rowCount).map(createRow));
  displayedRowCount = Math.max(displayedRowCount, rowCount);
  getElement("more").hidden = displayedRowCount >= listedTasks.length;
  setContent("more", `Show more (${formatInteger(listedTasks.length - displayedRowCount)} remaining)`);
}

function displayMoreRows() {
  const firstNewTask = listedTasks[displayedRowCount];
  displayRows(displayedRowCount + 5 * PAGE_SIZE);
  focusRow(firstNewTask);
}

function focusRow(task) {
  (getElement(getRowButtonId(task)) ?? getElement("list")).focus();
}

function renderTable(matchingTasks, configTaskCount) {
  [listedTasks, displayedRowCount] = [orderTasks(matchingTasks), 0];
  const countPrefix = listedTasks.length < configTaskCount ? `${formatInteger(listedTasks.length)} of ` : "";
  setContent("count", countPrefix + formatCount(configTaskCount, "task"));
  setContent("columns", COLUMNS.map(createHeaderCell));
  setContent("rows");
  displayRows(PAGE_SIZE);
  getElement("no-matches").hidden = listedTasks.length > 0;
  setContent("no-matches", "No task matches the search and filters. ", createClearButton("clear-empty"));
}

// Scrolls to the table, unless its first rows are already on the screen.
function revealTable() {
  const { top } = getElement("list").getBoundingClientRect();
  if (top < 0 || top > innerHeight - MIN_VISIBLE_TABLE_HEIGHT) getElement("list").scrollIntoView();
}
