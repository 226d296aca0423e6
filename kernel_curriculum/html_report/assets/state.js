// The view state. It is stored in the URL's fragment, so a reload, a link and the Back button all restore it.
//
// Every value is a string, and an unset key is absent. The keys are those of FACETS, and:
//   config: the selected config                 q: the search text
//   sort, order: the column and "descending"    at: the tolerance that is selected in the chart
//   task: the open task's id                    in: its config, if the id alone would open another task

let state = {};
let previousChangeKey = null;

function readStateFromUrl() {
  state = Object.fromEntries([...new URLSearchParams(location.hash.slice(1))].filter(([, value]) => value));
  if (!viewModel.configs.includes(state.config)) delete state.config;
  // A link to a task that this report lacks becomes a search, which shows that nothing matches.
  if (state.task && !tasksById.has(state.task)) state = { q: state.task };
  previousChangeKey = null;
}

// Applies `changes`, in which null unsets a key, and renders the page. Successive changes that have the same
// `changeKey`, such as the keystrokes of one search, share one history entry.
function updateState(changes, changeKey = null) {
  const opensTask = Boolean(changes.task && !state.task);
  const replacesEntry = Boolean(state.task) || (changeKey !== null && changeKey === previousChangeKey);
  const previousFragment = new URLSearchParams(state).toString();
  state = Object.fromEntries(Object.entries({ ...state, ...changes }).filter(([, value]) => value));
  const fragment = new URLSearchParams(state).toString();
  if (fragment === previousFragment) return;
  previousChangeKey = changeKey;
  renderPage();
  if (replacesEntry) history.replaceState(state.task ? history.state : null, "", `#${fragment}`);
  else history.pushState({ opensTask }, "", `#${fragment}`);
}

function getSelectedTolerance() {
  return PLOT_TOLERANCES.includes(+state.at) ? +state.at : viewModel.tolerance || PLOT_TOLERANCES[0];
}

function findTask(id, config) {
  const tasks = tasksById.get(id) ?? [];
  return tasks.find((task) => task.config === config) ?? tasks[0];
}

const getOpenTask = () => findTask(state.task, state.in ?? state.config);

function openTask(task) {
  updateState({ task: task.id, in: findTask(task.id, state.config) === task ? null : task.config });
}

// Closing a task undoes the history entry that opened it, so that Back does not open it again.
function closeTask() {
  if (history.state?.opensTask) history.back();
  else updateState({ task: null, in: null });
}
