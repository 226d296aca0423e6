import json

import pytest

from kernel_curriculum import UsageError, report
from tests.support import run_kcur


def test_report_writes_reproducible_page_without_local_paths(curriculum, tmp_path):
    process = run_kcur("report", "-o", tmp_path / "cli.html", "--json", cwd=curriculum)
    assert json.loads(process.stdout)["summary"] == {"sound": 3, "defective": 3, "broken": 3, "unverified": 3}
    assert "1 of the 12 tasks were not tested with mutants" in json.loads(process.stdout)["notes"][0]
    page_bytes = report(curriculum, tmp_path / "library.html").output.read_bytes()
    assert page_bytes == (tmp_path / "cli.html").read_bytes()
    assert bytes(curriculum.parent) not in page_bytes
    assert b"<img" not in page_bytes


@pytest.mark.parametrize(("tolerance", "expected_count"), [(2e-3, 3), (0.1, 4)])
def test_report_counts_defects_at_given_tolerance(curriculum, tmp_path, tolerance, expected_count):
    result = report(curriculum, tmp_path / "report.html", tolerance=tolerance)
    assert result.summary["defective"] == expected_count


def test_report_rejects_output_without_html_extension(curriculum):
    with pytest.raises(UsageError, match=r"\.html"):
        report(curriculum, curriculum / "manifest.json")


@pytest.mark.parametrize("link_target", [None, "manifest.json", "verification.jsonl", "original/all.jsonl"])
def test_report_rejects_output_that_is_not_earlier_report(curriculum, tmp_path, link_target):
    output = tmp_path / "index.html"
    if link_target:
        output.symlink_to(curriculum / link_target)
    else:
        output.write_text("<!doctype html><title>Another page</title>")
    expected_bytes = output.read_bytes()
    with pytest.raises(UsageError, match="-o"):
        report(curriculum, output)
    assert output.read_bytes() == expected_bytes


def test_report_replaces_earlier_report(curriculum, tmp_path):
    output = report(curriculum, tmp_path / "report.html").output
    report(curriculum, output, tolerance=0.1)
    assert b'"tolerance":0.1' in output.read_bytes()
