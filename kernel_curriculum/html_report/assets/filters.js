// Filtering, and the controls that show the counts: the result tiles, the bar charts and the filter chips.

const COLLAPSED_BAR_COUNTS = { finding: 12, level: 4, operator: 8 };
const MIN_HASH_PREFIX_LENGTH = 8;
// Each facet returns the values that a task has. `state[facet]` is the selected value.
const FACETS = {
  result: (task) => (task.isRepaired ? [task.category, "repaired"] : [task.category]),
  finding: (task) => task.findingCodes,
  level: (task) => [task.level ?? "none"],
  operator: getOperators,
  tolerance: (task) => getFailureDirections(task, getSelectedTolerance()),
};
const expandedFacets = new Set();

const getActiveFacets = () => Object.keys(FACETS).filter((facet) => state[facet]);

function matchesSearch(task, searchTerms) {
  const { program } = task;
  task.searchText ??= [task.id, ...FACETS.result(task), task.status, ...task.ops, ...program.operators, ...task.findingCodes].join("\n").toLowerCase();
  program.searchText ??= program.code.toLowerCase();
  return searchTerms.every(
    (term) =>
      task.searchText.includes(term) ||
      program.searchText.includes(term) ||
      (term.length >= MIN_HASH_PREFIX_LENGTH && program.codeSha256.startsWith(term)),
  );
}

// Returns the config's tasks, those that match every filter, and for each facet those that match every other filter.
function filterTasks() {
  const configTasks = viewModel.tasks.filter((task) => (state.config ? task.config === state.config : !task.isInPreviousConfig));
  const searchTerms = (state.q ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  const searchResults = searchTerms.length ? configTasks.filter((task) => matchesSearch(task, searchTerms)) : configTasks;
  const activeFacets = getActiveFacets();
  const applyFacets = (ignoredFacet) =>
    searchResults.filter((task) => activeFacets.every((facet) => facet === ignoredFacet || FACETS[facet](task).includes(state[facet])));
  const matchingTasks = applyFacets(null);
  const tasksByFacet = Object.fromEntries(Object.keys(FACETS).map((facet) => [facet, state[facet] ? applyFacets(facet) : matchingTasks]));
  return { configTasks, matchingTasks, tasksByFacet };
}

// Returns a button that selects `value` in `facet`, or clears the facet if `value` is null or is already selected.
function createFilterButton(facet, value, properties, ...children) {
  const isSelected = state[facet] === value;
  const toggleFilter = (event) => {
    updateState({ [facet]: isSelected ? null : value });
    // `detail` is 0 for a key press, after which scrolling would hide the focused button.
    if (event.detail && !isSelected) revealTable();
  };
  const pressedState = value === null ? null : isSelected;
  return createHtml("button", { id: `filter-${facet}-${value}`, "aria-pressed": pressedState, onclick: toggleFilter, ...properties }, children);
}

function renderTiles(tasks) {
  const createTile = (result) => {
    const taskCount = result ? tasks.filter((task) => FACETS.result(task).includes(result)).length : tasks.length;
    return createFilterButton(
      "result",
      result,
      { class: result },
      createHtml("span", { class: result ? "label dot" : "label" }, capitalize(result ?? "tasks")),
      createHtml("b", {}, formatInteger(taskCount)),
      result && taskCount > 0 && createHtml("span", { class: "muted" }, formatPercent(taskCount / tasks.length)),
    );
  };
  setContent("tiles", [null, ...CATEGORIES, ...(hasRepairs ? ["repaired"] : [])].map(createTile));
}

// Returns one bar for each value of `facet`, with its task count by category. The selected value always has a bar.
function countBars(facet, tasks) {
  const bars = new Map();
  const getBar = (name) => bars.get(name) ?? bars.set(name, { name, total: 0, categoryCounts: {} }).get(name);
  if (state[facet]) getBar(state[facet]);
  for (const task of tasks) {
    for (const name of new Set(FACETS[facet](task))) {
      const bar = getBar(name);
      bar.total += 1;
      bar.categoryCounts[task.category] = (bar.categoryCounts[task.category] ?? 0) + 1;
    }
  }
  return [...bars.values()].sort((a, b) => b.total - a.total);
}

function createBar(facet, { name, total, categoryCounts }, maxTotal) {
  const isNote = facet === "finding" && !defectCodes.has(name);
  const segments = isNote ? [["note", total]] : CATEGORIES.map((category) => [category, categoryCounts[category]]);
  const nonemptySegments = segments.filter(([, taskCount]) => taskCount);
  const description =
    facet === "finding"
      ? `${viewModel.findingDescriptions[name]} (${isNote ? "a note" : "a defect"})`
      : nonemptySegments.map(([category, taskCount]) => `${formatInteger(taskCount)} ${category}`).join(", ");
  const createSegment = ([className, taskCount]) => createHtml("i", { class: className, style: { width: `${(100 * taskCount) / maxTotal}%` } });
  return createFilterButton(
    facet,
    name,
    { title: `${name}: ${description}` },
    createHtml("span", { class: isNote ? "name muted" : "name" }, name),
    createHtml("span", { class: "track" }, nonemptySegments.map(createSegment)),
    createHtml("span", { class: "value" }, formatInteger(total)),
  );
}

function renderBarChart(facet, bars) {
  const id = `${facet}s`;
  const maxTotal = bars.reduce((maximum, bar) => Math.max(maximum, bar.total), 1);
  const isExpanded = expandedFacets.has(facet);
  const displayedBars = bars.filter((bar, index) => isExpanded || index < COLLAPSED_BAR_COUNTS[facet] || bar.name === state[facet]);
  const toggleExpansion = () => {
    if (!expandedFacets.delete(facet)) expandedFacets.add(facet);
    preserveFocus(() => renderBarChart(facet, bars), "list");
  };
  const expansionButton = createHtml(
    "button",
    { id: `expand-${id}`, class: "link", "aria-expanded": isExpanded, onclick: toggleExpansion },
    isExpanded ? "Show fewer" : `Show all ${formatInteger(bars.length)}`,
  );
  setContent(
    id,
    displayedBars.map((bar) => createBar(facet, bar, maxTotal)),
    bars.length > COLLAPSED_BAR_COUNTS[facet] && expansionButton,
    !bars.length && createHtml("p", { class: "muted" }, "None are known for these tasks."),
  );
}

function renderBarCharts(tasksByFacet) {
  const findingBars = countBars("finding", tasksByFacet.finding).sort((a, b) => defectCodes.has(b.name) - defectCodes.has(a.name));
  renderBarChart("finding", findingBars);
  const levelBars = countBars("level", tasksByFacet.level).sort((a, b) => (a.name < b.name ? -1 : 1));
  renderBarChart("level", levelBars);
  renderBarChart("operator", countBars("operator", tasksByFacet.operator));
}

function createClearButton(id) {
  const clearFilters = () => updateState(Object.fromEntries([...Object.keys(FACETS), "q"].map((key) => [key, null])));
  return createHtml("button", { id, class: "link", onclick: clearFilters }, "Clear all");
}

function renderFilterChips() {
  const createFilterChip = (facet) => {
    const label = facet === "tolerance" ? `tolerance ${formatTolerance(getSelectedTolerance())}` : facet;
    return createHtml(
      "button",
      { id: `chip-${facet}`, class: "chip", title: "Remove this filter", onclick: () => updateState({ [facet]: null }) },
      `${label}: ${state[facet]} ×`,
    );
  };
  const activeFacets = getActiveFacets();
  setContent("filters", activeFacets.map(createFilterChip), (activeFacets.length > 0 || state.q) && createClearButton("clear"));
}
