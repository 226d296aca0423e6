"""Checks that the manual's links resolve, and that its tables are complete."""

import re

import pytest
from markdown_it import MarkdownIt

from kernel_curriculum.curate.repair.obstacles import OBSTACLE_DESCRIPTIONS
from kernel_curriculum.findings.rules import DEFECT_DESCRIPTIONS, NOTE_DESCRIPTIONS
from tests.docs.page_runner import DOCS_DIRECTORY
from tests.support import REPOSITORY_ROOT

PAGE_PATHS = sorted([*REPOSITORY_ROOT.glob("*.md"), *DOCS_DIRECTORY.glob("*.md")])


def find_relative_links(page_path):
    tokens = MarkdownIt("js-default").parse(page_path.read_text(encoding="utf-8"))
    inline_tokens = (child for token in tokens for child in token.children or ())
    targets = (token.attrGet("href") or token.attrGet("src") for token in inline_tokens)
    return [target for target in targets if target and "://" not in target]


def find_anchors(page_path):
    headings = re.findall(r"^#+ (.*)", page_path.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def is_valid_link(page_path, link):
    relative_path, _, anchor = link.partition("#")
    target_path = page_path.parent / relative_path if relative_path else page_path
    return target_path.exists() and (not anchor or anchor in find_anchors(target_path))


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda page_path: page_path.name)
def test_page_has_no_broken_links(page_path):
    assert [link for link in find_relative_links(page_path) if not is_valid_link(page_path, link)] == []


def test_readme_links_to_every_page():
    expected_links = {f"docs/{page_path.name}" for page_path in DOCS_DIRECTORY.glob("*.md")}
    assert expected_links <= set(find_relative_links(REPOSITORY_ROOT / "README.md"))


def test_verifying_page_documents_every_finding_code():
    page_text = (DOCS_DIRECTORY / "verifying.md").read_text(encoding="utf-8")
    finding_codes = [*DEFECT_DESCRIPTIONS, *NOTE_DESCRIPTIONS]
    assert [code for code in finding_codes if f"| `{code}` |" not in page_text] == []


def test_repairing_page_documents_every_obstacle_code():
    page_text = (DOCS_DIRECTORY / "repairing.md").read_text(encoding="utf-8")
    assert [code for code in OBSTACLE_DESCRIPTIONS if f"| `{code}` |" not in page_text] == []
