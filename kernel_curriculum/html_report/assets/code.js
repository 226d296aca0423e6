// Listings of Python code and of diffs, with syntax highlighting and annotated lines.

const MAX_HIGHLIGHTED_CHARACTERS = 200_000;
const PYTHON_KEYWORDS =
  "False None True and as assert async await break class continue def del elif else except finally for from " +
  "global if import in is lambda nonlocal not or pass raise return try while with yield";
const TOKEN_PATTERN = new RegExp(
  [
    /(?<comment>#.*)/.source,
    /(?<string>(?:\b[rbfuRBFU]{1,2})?(?:"""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)|"(?:[^"\\\n]|\\[^])*"?|'(?:[^'\\\n]|\\[^])*'?))/.source,
    `(?<keyword>\\b(?:${PYTHON_KEYWORDS.replaceAll(" ", "|")})\\b)`,
    /(?<number>\b\d[\w.]*(?:(?<=e)[-+]\d+)?)/.source,
    /(?<call>\b[A-Za-z_]\w*(?=\())/.source,
  ].join("|"),
  "g",
);
const DIFF_LINE_CLASSES = { "+": "added", "-": "removed", "@": "comment" };

const splitLines = (text) => text.trimEnd().split(/\r\n?|\n/);

// Returns the nodes of each line. A token that spans several lines, such as a docstring, is split between them.
function highlightLines(code) {
  const lines = [[]];
  const appendText = (text, tokenType) =>
    text.split("\n").forEach((part, index) => {
      if (index) lines.push([]);
      lines.at(-1).push(tokenType ? createHtml("span", { class: tokenType }, part) : part);
    });
  let previousEnd = 0;
  for (const token of code.matchAll(TOKEN_PATTERN)) {
    appendText(code.slice(previousEnd, token.index));
    appendText(token[0], Object.keys(token.groups).find((name) => token.groups[name]));
    previousEnd = token.index + token[0].length;
  }
  appendText(code.slice(previousEnd));
  return lines;
}

const createListing = (label, ...children) => createHtml("div", { class: "listing", role: "group", "aria-label": label }, children);
const createAnnotation = ({ title, detail }) => createHtml("p", {}, createHtml("b", {}, title), detail);

// The annotations of one line after the first are collapsed, so that the code stays readable.
function createAnnotations([firstAnnotation, ...otherAnnotations]) {
  const summary = createHtml("summary", {}, `${formatInteger(otherAnnotations.length)} more`);
  const collapsedAnnotations = otherAnnotations.length > 0 && createHtml("details", {}, summary, otherAnnotations.map(createAnnotation));
  return firstAnnotation && createHtml("div", { class: "annotations" }, createAnnotation(firstAnnotation), collapsedAnnotations);
}

// An annotation without a line in `code` is displayed at the end.
function createCodeListing(code, annotations) {
  const text = splitLines(code).join("\n");
  const lines = text.length > MAX_HIGHLIGHTED_CHARACTERS ? text.split("\n") : highlightLines(text);
  const createLine = (nodes, index) => {
    const lineAnnotations = annotations.filter(({ line }) => line === index + 1);
    const className = lineAnnotations.length ? "line marked" : "line";
    return [createHtml("code", { id: `line-${index + 1}`, class: className, "data-number": index + 1 }, nodes), createAnnotations(lineAnnotations)];
  };
  return createListing("Code", lines.map(createLine), createAnnotations(annotations.filter(({ line }) => !lines[line - 1])));
}

function createDiffListing(diff) {
  const lines = splitLines(diff);
  const hunkLines = lines.slice(Math.max(0, lines.findIndex((line) => line.startsWith("@@"))));
  return createListing("Diff", hunkLines.map((line) => createHtml("code", { class: `line ${DIFF_LINE_CLASSES[line[0]] ?? ""}` }, line)));
}
