"""Tests of the report page in a real browser."""

import shlex
from contextlib import ExitStack
from importlib import import_module
from itertools import chain

import pytest

from kernel_curriculum import add, report
from kernel_curriculum.findings.record_store import encode_records
from tests.html_report.samples import CODES, MARKUP, RECORDS, ROWS
from tests.support import make_record, write_jsonl, write_tasks

PHONE_OPTIONS = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright")
    from scripts.screenshot_report import CHROMIUM_PATH, launch_chromium

    if not CHROMIUM_PATH:
        pytest.skip("chromium is not on PATH")
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def pages_by_options():
    """The open pages, by their context options. Tests share them, because a new one starts a process."""
    return {}


@pytest.fixture
def open_report(browser, pages_by_options, curriculum, tmp_path):
    """Yield a function that opens a report. A script error, CSP violation or request fails the test."""
    errors = []
    with ExitStack() as stack:

        def open_page(fragment="", source=curriculum, report_options=None, **context_options):
            url = report(source, tmp_path / "report.html", **(report_options or {})).output.as_uri()
            if (key := repr(context_options)) not in pages_by_options:
                pages_by_options[key] = browser.new_page(offline=True, **context_options)
            page = pages_by_options[key]
            page.set_default_timeout(20_000)
            listeners = {
                "pageerror": lambda error: errors.append(error),
                "console": lambda message: errors.append(message.text),
                "request": lambda request: request.url.startswith(url) or errors.append(request.url),
            }
            for event, listener in listeners.items():
                page.on(event, listener)
                stack.callback(page.remove_listener, event, listener)
            stack.callback(page.goto, "about:blank")
            page.goto(url + fragment)
            return page

        yield open_page
    assert not errors


def get_listed_task_ids(page):
    return page.locator("#rows td button").all_text_contents()


def get_bar_counts(page, chart_id):
    names, counts = (page.locator(f"#{chart_id} .{part}").all_text_contents() for part in ("name", "value"))
    return dict(zip(names, map(int, counts), strict=True))


def get_focused_id(page):
    return page.evaluate("document.activeElement.id")


def get_commands(page, container="#detail"):
    """Return the displayed commands, after checking that the CLI parses each of them."""
    commands = page.locator(f"{container} .command code").all_text_contents()
    for command in chain.from_iterable(line.split(" && ") for line in commands):
        _, name, *arguments = shlex.split(command.removesuffix(" > fix.py"))
        import_module(f"kernel_curriculum.cli.{name}").command.make_context(name, arguments)
    return commands


def open_task(page, task_id):
    page.evaluate("(task) => location.hash = new URLSearchParams({ task })", task_id)
    page.wait_for_selector("#detail[open]")
    page.locator("#detail-title").and_(page.get_by_text(task_id, exact=True)).wait_for()


def wait_until_task_is_closed(page):
    page.wait_for_url(lambda url: "task=" not in url)
    page.wait_for_selector("#detail", state="hidden")


def test_page_shows_overview(open_report):
    page = open_report()
    assert page.locator("#tiles b").all_text_contents() == ["12", "3", "3", "3", "3", "1"]
    assert "8 tasks ran on H100" in page.inner_text("#summary")
    assert "1 of the 12 tasks were verified on a CPU" in page.inner_text("#warnings")
    assert "1 of the 12 tasks were not tested with mutants" in page.inner_text("#warnings")
    assert page.inner_text("#timings-caption") == "One eager forward pass, for 2 tasks on H100"
    assert get_bar_counts(page, "levels") == {"L1": 11, "L2": 1}
    assert "Verify 3 tasks without a current record" in page.inner_text("#next-step")
    page.select_option("#config", "pair")
    assert get_listed_task_ids(page) == ["tiny", "sound"]


@pytest.mark.parametrize(
    ("task_ids", "expected_text", "expected_commands"),
    [
        (["sound", "mutant", "ambiguous"], "1 of the 2 defective tasks", ["kcur repair --gpu"]),
        (["sound", "ambiguous"], "cannot be repaired", ["kcur repair --gpu --drop-unrepaired"]),
        (["sound"], "", []),
    ],
)
def test_page_gives_next_step_for_curriculum(
    open_report, tmp_path, task_ids, expected_text, expected_commands
):
    directory = tmp_path / "curriculum"
    add(write_tasks(tmp_path / "main.jsonl", {task_id: CODES[task_id] for task_id in task_ids}), directory)
    (directory / "verification.jsonl").write_bytes(encode_records(RECORDS))
    page = open_report(source=directory)
    assert expected_text in page.inner_text("#next-step")
    assert get_commands(page, "#next-step") == expected_commands


def test_page_gives_next_step_for_each_task_state(open_report):
    page = open_report()
    expected_first_commands = {
        "sound": [],
        "mutant": [
            "kcur repair --gpu --task mutant",
            "kcur patch --task mutant --drop --reason 'mutant-passes'",
        ],
        "outdated": ["kcur verify --gpu --task outdated"],
        "stale": ["kcur verify --gpu --task stale"],
        "missing": ["kcur verify --gpu --task missing"],
        "timeout": [
            "kcur verify --gpu --task timeout --timeout 120",
            "kcur patch --task timeout --show > fix.py",
        ],
    }
    for task_id, expected_commands in expected_first_commands.items():
        open_task(page, task_id)
        assert get_commands(page)[:2] == expected_commands
    open_task(page, "tiny")
    assert get_commands(page)[-1] == "kcur verify --gpu --task tiny --tolerance 3e-4"
    open_task(page, "ambiguous")
    assert "repair cannot fix this task, because it has several correct answers" in page.inner_text("#detail")
    assert get_commands(page)[-1] == "kcur patch --task ambiguous --drop --reason 'ambiguous-output'"


def test_page_gives_select_command_with_tolerance_for_raw_source(open_report, curriculum, tmp_path):
    options = {"verified": curriculum / "verification.jsonl", "tolerance": 1e-3}
    page = open_report("#task=mutant", write_jsonl(tmp_path / "tasks.jsonl", ROWS), options)
    assert get_commands(page) == [
        "kcur select SOURCE --verified RECORDS --name train --tolerance 1e-3 --keep-repairable"
        " && kcur repair --gpu --tolerance 1e-3"
    ]


def test_page_copies_command_with_quoted_task_id(open_report, tmp_path):
    task_id = "it's $(id) `x` 1"
    source = write_tasks(tmp_path / "tasks.jsonl", {task_id: "x", "a\x1b[201~b": "y"})
    page = open_report(source=source, permissions=["clipboard-read", "clipboard-write"])
    open_task(page, task_id)
    page.click("#detail .command button")
    page.get_by_text("Copied").wait_for()
    assert shlex.split(page.evaluate("navigator.clipboard.readText()"))[-2:] == ["--task", task_id]
    page.click("#next")
    assert get_commands(page) == ["kcur verify SOURCE -o RECORDS --gpu --task TASK_ID"]


def test_page_marks_line_of_mutant_ambiguity_or_error(open_report):
    page = open_report()
    expected_annotations = {
        "mutant": "tanh on line 12 is skipped",
        "ambiguous": "eigh has several correct results",
        "error": "NameError: y",
    }
    for task_id, expected_text in expected_annotations.items():
        open_task(page, task_id)
        assert page.locator("#detail .marked").all_text_contents() == [CODES[task_id].splitlines()[11]]
        assert expected_text in page.inner_text("#detail .marked + .annotations")
    open_task(page, "mutant")
    page.click("#detail .annotations summary")
    assert "replaced by zeros\nIts error is 0 in the task's own check, but 0.5 with noise" in page.inner_text(
        "#detail .annotations"
    )


def test_page_shows_diff_of_repaired_task(open_report):
    page = open_report()
    page.click("#tiles .repaired")
    assert get_listed_task_ids(page) == ["repaired"]
    page.click("#rows tr")
    assert "changed the distribution of the inputs, to remove mutant-passes" in page.inner_text("#detail")
    assert page.locator("#detail .removed").all_text_contents() == ["-    return [x]"]
    assert page.locator("#detail .added").all_text_contents() == ["+    return [x * 4]  # <b>"]


def test_page_states_checks_and_safe_range_of_each_task(open_report):
    page = open_report()
    expected_texts = {
        "sound": ["64 of 200 tested", "2.5 ms on H100"],
        "tiny": ["all-zero output", "at least 1e-4 and less than 1e-3", "1e-2, is outside"],
        "noisy": ["at least 1e-3 and less than 1.004e-2", "1e-2, is inside"],
        "outdated": ["did not have every check", "safe range is unknown", "not tested"],
        "stale": ["code has changed since it was verified"],
    }
    for task_id, texts in expected_texts.items():
        open_task(page, task_id)
        assert [text for text in texts if text not in page.inner_text("#detail")] == []
    row_cells = page.locator("#rows tr", has_text="outdated").locator("td").all_text_contents()
    assert {"partly checked", "unknown"} <= set(row_cells)


def test_page_restores_view_from_url_after_reload(open_report):
    page = open_report()
    page.select_option("#config", "all")
    page.click("#tiles .defective")
    page.click("#operators button:has-text('torch.tanh')")
    page.fill("#search", "def forward")
    page.click("#sort-id")
    page.click("#sort-id")
    page.click("#rows tr:nth-child(2)")
    page.reload()
    assert get_listed_task_ids(page) == ["tiny", "mutant", "ambiguous"]
    assert (page.input_value("#config"), page.input_value("#search")) == ("all", "def forward")
    assert page.inner_text("#detail-title") == "mutant"


def test_page_keeps_controls_and_table_in_sync_through_history(open_report):
    page = open_report()
    page.select_option("#config", "pair")
    page.locator("#search").press_sequentially("tiny")
    page.go_back()
    assert (page.input_value("#search"), get_listed_task_ids(page)) == ("", ["tiny", "sound"])
    page.goto("about:blank")
    page.go_back()
    assert (page.input_value("#config"), get_listed_task_ids(page)) == ("pair", ["tiny", "sound"])
    page.go_back()
    assert (page.input_value("#config"), len(get_listed_task_ids(page))) == ("", len(ROWS))


def test_page_ignores_unknown_values_in_url(open_report):
    page = open_report("#config=removed&sort=x&at=7&other=%E0%A4%A")
    assert len(get_listed_task_ids(page)) == len(ROWS)


def test_page_reports_no_match_for_link_to_unknown_task(open_report):
    page = open_report("#task=removed")
    assert (page.input_value("#search"), page.is_visible("#no-matches")) == ("removed", True)


def test_page_links_to_right_program_when_configs_share_id(open_report, tmp_path):
    files = [write_tasks(tmp_path / f"{name}.jsonl", {"t0": f"{name} = 1"}) for name in ("first", "second")]
    add(files, tmp_path / "curriculum")
    records = [make_record("t0", "second = 1", status="crash")]
    (tmp_path / "curriculum/verification.jsonl").write_bytes(encode_records(records))
    page = open_report(source=tmp_path / "curriculum")
    page.click("#rows tr:last-child")
    page.reload()
    assert page.inner_text("#detail .line") == "second = 1"
    assert get_commands(page)[0] == "kcur patch --task t0 --config second --show > fix.py"


def test_tolerance_chart_counts_both_failure_directions_by_keyboard(open_report):
    page = open_report()

    def get_legend_values():
        return page.locator("#tolerances-legend b").all_text_contents()

    assert get_legend_values() == ["At 1e-2:", "1", "2", "3"]
    assert "1 had only some checks" in page.inner_text("#tolerances-caption")
    page.press("#tolerances", "ArrowRight")
    assert get_legend_values() == ["At 2e-2:", "1", "3", "4"]
    page.keyboard.press("Home")
    assert get_legend_values() == ["At 1e-5:", "7", "1", "7"]
    assert "A correct answer can fail: 7 tasks" in page.get_attribute("#tolerances", "aria-valuetext")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert get_listed_task_ids(page) == ["mutant"]


def test_bars_count_tasks_that_match_other_filters(open_report):
    page = open_report()
    page.click("#findings button:has-text('zeros-pass')")
    assert get_listed_task_ids(page) == ["tiny"]
    assert get_bar_counts(page, "operators") == {"torch.tanh": 1, "torch.mul": 1}
    assert get_bar_counts(page, "findings")["mutant-passes"] == 1
    assert page.locator("#tiles b").all_text_contents() == ["1", "0", "1", "0", "0", "0"]
    first_row = page.locator("#rows tr").bounding_box()
    assert 0 < first_row["y"] < page.viewport_size["height"] - first_row["height"]


def test_page_offers_clear_all_when_nothing_matches(open_report):
    page = open_report("#result=sound&level=L1")
    page.fill("#search", "nothing(")
    assert "No task matches" in page.inner_text("#no-matches")
    page.click("#no-matches button")
    assert (page.inner_text("#count"), page.input_value("#search")) == ("12 tasks", "")
    assert (page.is_hidden("#no-matches"), get_focused_id(page)) == (True, "list")


def test_search_matches_findings_code_or_hash(open_report):
    page = open_report()
    queries = {"ZEROS-PASS": "tiny", "tanh(x) 10": "error", RECORDS[3].code_sha256[:8]: "mutant"}
    for query, expected_id in queries.items():
        page.fill("#search", query)
        assert get_listed_task_ids(page) == [expected_id]


def test_page_handles_large_unverified_source_in_dark_mode(open_report, tmp_path):
    rows = [{"_task_id": f"{index}", "code": "x = 64", "ops": [f"op{index % 50}"]} for index in range(1500)]
    page = open_report(source=write_jsonl(tmp_path / "tasks.jsonl", rows), color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(14, 17, 22)"
    assert "No task has been verified" in page.inner_text("#summary")
    assert page.is_hidden("#charts")
    assert (len(get_listed_task_ids(page)), page.inner_text("#count")) == (100, "1,500 tasks")
    page.click("#more")
    assert len(get_listed_task_ids(page)) == 600
    assert len(get_bar_counts(page, "operators")) == 8
    page.click("#operators button:text-is('Show all 50')")
    assert len(get_bar_counts(page, "operators")) == 50
    page.fill("#search", "64")
    assert get_listed_task_ids(page)[:3] == ["64", "164", "264"]
    page.keyboard.press("Enter")
    assert page.inner_text("#detail-title") == "64"


def test_page_keeps_keyboard_focus_after_each_action(open_report):
    page = open_report()
    for element_id in (
        "sort-eager",
        "filter-level-L1",
        "filter-result-defective",
        "filter-finding-mutant-passes",
    ):
        page.press(f"#{element_id}", "Enter")
        assert get_focused_id(page) == element_id
    page.press("#clear", "Enter")
    page.keyboard.press("Tab")
    assert get_focused_id(page) == "search"
    assert get_listed_task_ids(page)[:2] == ["tiny", "sound"]
    page.press("#rows button", "Enter")
    page.press("#next", "Enter")
    assert (page.inner_text("#detail-title"), get_focused_id(page)) == ("sound", "next")
    page.keyboard.press("Escape")
    wait_until_task_is_closed(page)
    assert page.evaluate("document.activeElement.textContent") == "sound"


def test_timing_chart_opens_clicked_task(open_report):
    page = open_report("#q=sound")
    canvas = page.locator("#timings canvas")
    # The canvas has one point, so its first painted pixel belongs to that point.
    position = canvas.evaluate("""(canvas) => {
        const { data, width } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const pixelIndex = Math.floor(data.findIndex(Boolean) / 4);
        return { x: pixelIndex % width, y: Math.floor(pixelIndex / width) };
    }""")
    canvas.hover(position=position)
    assert page.inner_text("#tooltip") == "sound\n2.5 ms, 8.19 k FLOPs"
    canvas.click(position=position)
    assert (page.inner_text("#detail-title"), page.is_hidden("#tooltip")) == ("sound", True)


def test_phone_shows_result_column_and_no_tooltip(open_report):
    page = open_report(**PHONE_OPTIONS)
    page.tap("#tolerance-chart summary")
    page.tap("#tolerances svg", position={"x": 50, "y": 50})
    assert page.inner_text("#tolerances-legend b") == "At 1e-5:"
    assert page.is_hidden("#tooltip")
    result_header = page.locator("th:has(#sort-result)").bounding_box()
    assert result_header["x"] + result_header["width"] < 390
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_phone_back_closes_task_without_leaving_page(open_report):
    page = open_report("#result=defective", **PHONE_OPTIONS)
    page.tap("#rows tr")
    page.tap("#next")
    page.go_back()
    wait_until_task_is_closed(page)
    assert page.url.endswith("#result=defective")
    page.tap("#rows tr")
    page.tap("#close")
    wait_until_task_is_closed(page)
    page.go_back()
    assert page.url == "about:blank"


def test_page_renders_task_markup_as_text(open_report):
    page = open_report()
    page.click("#rows tr:last-child")
    page.reload()
    assert page.text_content("h1") == page.text_content("#detail-title") == MARKUP
    assert "\n".join(page.locator("#detail .line").all_text_contents()) == CODES[MARKUP]
    assert page.text_content("#detail .annotations") == MARKUP
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
