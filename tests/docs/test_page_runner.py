import pytest

from tests.docs.page_runner import run_page

INVALID_PAGES = {
    "failing-command": "```sh\nfalse\ntrue\n```",
    "unexpected-success": "```sh\ntrue  # exits 1\n```",
    "unset-variable": "```sh\necho $UNSET_NAME\n```",
    "different-output": "```sh\necho a\n```\n<!-- docs: output -->\n```text\nb\n```",
    "failing-assertion": "```python\nassert False\n```",
    "no-executable-block": "<!-- docs: skip -->\n```sh\ntrue\n```",
}


@pytest.mark.parametrize("page_text", INVALID_PAGES.values(), ids=INVALID_PAGES)
def test_run_page_fails_for_invalid_page(tmp_path, page_text):
    (tmp_path / "page.md").write_text(page_text + "\n")
    with pytest.raises(AssertionError):
        run_page(tmp_path / "page.md", tmp_path)
