"""`report()`: write one HTML file that embeds its script, styles and data."""

import base64
import hashlib
import html
from pathlib import Path
from string import Template

import msgspec

from ..curate.record_lookup import read_source_records
from ..curriculum.output_check import check_output_path
from ..defaults import DEFAULT_REPORT_FILE, DEFAULT_TOLERANCE
from ..errors import UsageError
from ..findings.rules import check_tolerance
from ..findings.summary import Category
from ..progress import ProgressCallback, ignore_progress
from ..sources.inputs import SourceInput, list_source_paths
from ..sources.reader import read_source
from ..sources.source import Source
from ..utils.arguments import PathOrPaths, ensure_list
from ..utils.atomic_write import stage_file
from ..version import __version__
from .view_model import ViewModel, build_view_model

_SCRIPT_FILES = (
    "dom.js",
    "model.js",
    "state.js",
    "filters.js",
    "charts.js",
    "table.js",
    "next_steps.js",
    "code.js",
    "detail.js",
    "main.js",
)
_PAGE_SIGNATURE = rb'<meta name="generator" content="kcur '


class ReportResult(msgspec.Struct, frozen=True):
    """The result of `report`."""

    output: Path
    """The HTML file."""
    tasks: int
    """The number of tasks. A task that is in several configs counts once."""
    summary: dict[Category, int]
    """The number of sound, defective, broken and unverified tasks."""
    notes: list[str]
    """Warnings about tasks that were verified on a CPU, in only one mode, or without every check."""


def report(
    source: SourceInput = ".",
    output: str | Path = DEFAULT_REPORT_FILE,
    *,
    config: str | None = None,
    code_column: str | None = None,
    verified: PathOrPaths = (),
    tolerance: float = DEFAULT_TOLERANCE,
    progress: ProgressCallback = ignore_progress,
) -> ReportResult:
    """Write an HTML page that shows a source's tasks and their findings. The page works offline.

    Args:
        source: A curriculum directory, any other source that `select` reads, or rows in memory (a
            `datasets.Dataset` or a list of dicts).
        output: The file to write. Its name must end in `.html` or `.htm`. An existing file is replaced
            only if it is an earlier report.
        config: The only config to show. By default, all configs are shown.
        code_column: The column that contains the programs. By default, it is detected.
        verified: Records files written by `verify`. They take precedence over the source's own records.
        tolerance: The tolerance at which the findings are computed.
        progress: Called as `progress(stage, done, total)` while the source is read.

    Returns:
        The path of the page and the number of tasks in each category.

    Raises:
        UsageError: `tolerance` is outside [0, 1), or `output` has another extension or is another file.
        KcurError: The source or a records file cannot be read, or a `verified` file matches no task.
    """
    check_tolerance(tolerance)
    output_path = Path(output)
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"output must end in .html or .htm because the report is a web page, got {output}.")
    input_paths = [*list_source_paths(source), *ensure_list(verified)]
    check_output_path(output_path, inputs=input_paths, signature=_PAGE_SIGNATURE)
    task_source = read_source(source, config=config, code_column=code_column, progress=progress)
    records = read_source_records([task_source], verified).records
    view_model = build_view_model(task_source, records, tolerance)
    chunks = _render_page(_get_title(task_source), view_model)
    with stage_file(output_path) as staged_path, staged_path.open("wb") as file:
        file.writelines(chunks)
    category_counts = view_model.task_counts_by_category
    return ReportResult(
        output_path, sum(category_counts.values()), category_counts, view_model.coverage_warnings
    )


def _get_title(source: Source) -> str:
    if source.curriculum_directory and source.manifest:
        from ..curriculum.metadata.card import parse_card, read_card_text  # YAML is slow to import.

        card = parse_card(read_card_text(source.curriculum_directory, source.manifest))
        return card.pretty_name or source.name
    return source.repo_id or source.name


def _render_page(title: str, view_model: ViewModel) -> list[bytes]:
    """Return the page in chunks, because joining them would copy all the data again."""
    script, style = "\n".join(map(_read_asset, _SCRIPT_FILES)), _read_asset("report.css")
    # Whatever a task's text contains, the browser runs only this script and makes no request.
    policy = (
        f"default-src 'none'; script-src {_compute_csp_hash(script)}; "
        f"style-src {_compute_csp_hash(style)}; img-src data:"
    )
    markup = Template(_read_asset("report.html").rstrip()).substitute(
        title=html.escape(title), version=__version__, style=style, policy=html.escape(policy)
    )
    # With every "<" escaped, the data cannot close its script element.
    data = msgspec.json.encode(view_model).replace(b"<", rb"\u003c")
    return [
        markup.encode(errors="replace"),
        b'\n<script type="application/json" id="data">',
        data,
        f"</script>\n<script>{script}</script>\n</body>\n</html>\n".encode(),
    ]


def _read_asset(file_name: str) -> str:
    return (Path(__file__).with_name("assets") / file_name).read_text(encoding="utf-8")


def _compute_csp_hash(text: str) -> str:
    """Return the Content Security Policy source expression that allows the inline `text`."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
