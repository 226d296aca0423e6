// Renders the page from `state`, and connects the static controls to it.

let renderedListKey = null;
let renderedTask;

function renderHeader() {
  const hardwareSummaries = Object.entries(viewModel.taskCountsByHardware).map(
    ([hardware, taskCount]) => `${formatCount(taskCount, "task")} ran on ${formatHardware(hardware)}`,
  );
  setContent(
    "summary",
    hardwareSummaries.length
      ? `${hardwareSummaries.join("; ")}. The findings are for a tolerance of ${formatTolerance(viewModel.tolerance)}.`
      : "No task has been verified.",
  );
  setContent("warnings", viewModel.coverageWarnings.map((warning) => createHtml("p", {}, warning.replaceAll("`", ""))));
  const configOptions = viewModel.configs.map((name) => createHtml("option", { value: name }, name));
  setContent("config", createHtml("option", { value: "" }, "All configs"), configOptions);
  getElement("config").hidden = viewModel.configs.length < 2;
  getElement("level-panel").hidden = !hasOpLabels;
  getElement("tolerance-chart").hidden = !hasAudits;
  getElement("timing-chart").hidden = !viewModel.timingHardware;
}

function renderCharts({ matchingTasks, tasksByFacet } = filterTasks()) {
  renderToleranceChart(tasksByFacet.tolerance);
  renderTimingChart(matchingTasks);
}

function renderList() {
  const selection = filterTasks();
  renderTiles(selection.tasksByFacet.result);
  renderBarCharts(selection.tasksByFacet);
  renderCharts(selection);
  renderFilterChips();
  renderTable(selection.matchingTasks, selection.configTasks.length);
}

function renderDialog() {
  const [dialog, task, previousTask] = [getElement("detail"), getOpenTask(), renderedTask];
  renderedTask = task;
  if (task) {
    preserveFocus(() => renderDetail(task), "close");
    if (!dialog.open) dialog.showModal();
    dialog.scrollTop = 0;
  } else if (previousTask) {
    dialog.close();
    focusRow(previousTask);
  }
}

function renderPage() {
  hideTooltip();
  getElement("config").value = state.config ?? "";
  if (getElement("search").value !== (state.q ?? "")) getElement("search").value = state.q ?? "";
  // Opening a task leaves the list as it is, with its displayed rows and its scroll position.
  const listKey = JSON.stringify({ ...state, task: undefined, in: undefined });
  if (listKey !== renderedListKey) preserveFocus(renderList, "list");
  renderedListKey = listKey;
  renderDialog();
}

function restoreView() {
  readStateFromUrl();
  renderPage();
}

function handleShortcut(event) {
  if (event.key !== "/" || event.target === getElement("search") || getElement("detail").open) return;
  event.preventDefault();
  getElement("search").focus();
}

function handleSearchKey(event) {
  if (event.key !== "Enter" || event.isComposing || !listedTasks.length) return;
  event.preventDefault(); // Otherwise the same key press would activate the panel's Close button.
  openTask(listedTasks[0]);
}

function connectControls() {
  const dialog = getElement("detail");
  getElement("config").addEventListener("change", ({ target }) => updateState({ config: target.value }));
  getElement("search").addEventListener("input", ({ target }) => updateState({ q: target.value }, "search"));
  getElement("search").addEventListener("keydown", handleSearchKey);
  getElement("more").addEventListener("click", displayMoreRows);
  dialog.addEventListener("mousedown", ({ target, offsetX }) => target === dialog && offsetX < 0 && dialog.close());
  dialog.addEventListener("close", () => !dialog.open && state.task && closeTask());
  connectToleranceChart();
  const redrawCharts = () => preserveFocus(renderCharts, "list");
  const resizeObserver = new ResizeObserver(redrawCharts);
  for (const plot of document.querySelectorAll(".plot")) resizeObserver.observe(plot);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawCharts);
  addEventListener("keydown", handleShortcut);
  addEventListener("scroll", hideTooltip);
  addEventListener("popstate", restoreView);
}

// On a phone, the collapsed panels keep the table near the top.
if (matchMedia("(max-width: 900px)").matches) for (const panel of document.querySelectorAll("details")) panel.open = false;
renderHeader();
renderOverallStep();
connectControls();
restoreView();
