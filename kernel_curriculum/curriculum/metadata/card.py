"""The types, parser and templates of `dataset_card/card.yaml`, the metadata that kcur cannot compute."""

import re
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import Struct

from ...errors import KcurError, Problem
from ...utils.arguments import ensure_list
from ...utils.files import read_text, resolve_safe_path
from ..layout import CARD_FILE, README_FILE
from ..manifest import Manifest

MAX_CARD_BYTES = 2**20

_SOURCES_TEMPLATE = """\
sources:
  - title:     # the dataset that the tasks come from, or your own name for them
    authors:   # the people or organization to credit
    url:       # where the dataset is published (optional)
    license:   # the dataset's license
    revision:  # the dataset's commit; leave this blank if it was not recorded
    # If there are multiple sources, add a line such as `configs: [first, second]` to each.
"""


class Attribution(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One source of tasks. Any field can be blank, but `build` requires `title`, `authors` and `license`."""

    title: str | None = None
    authors: str | list[str] | None = None
    url: str | None = None
    license: str | None = None
    revision: str | None = None
    note: str | None = None
    """Additional text for the attribution, such as the changes that the source had already made."""
    configs: list[str] | None = None
    """The configs from this source. If omitted, a card's only source is the default for all configs."""


class Card(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The contents of `card.yaml`."""

    pretty_name: str | None = None
    license: str | None = None
    description: str | None = None
    sources: list[Attribution] | None = None
    changes: str | list[str] | None = None
    notes: dict[str, str | None] | None = None
    """A note for each config, keyed by config name."""
    tags: list[str] | None = None


def get_nonblank_strings(value: str | list[str] | None) -> list[str]:
    """Return the non-blank values of a card field that accepts a string or a list of strings."""
    return [text for text in ensure_list(value) if text.strip()]


class _StringScalarLoader(yaml.BaseLoader):
    """A YAML loader that reads every scalar except null as a string, such as the revision `12e4567`.

    It rejects aliases, duplicate keys and lone surrogates.
    """

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            mark = self.peek_event().start_mark  # type: ignore[no-untyped-call]
            raise yaml.MarkedYAMLError(problem="aliases (*name) are not supported", problem_mark=mark)
        return super().compose_node(parent, index)

    def construct_scalar(self, node: Any) -> Any:
        if node.style is None and node.value in ("", "~", "null", "Null", "NULL"):
            return None
        # The round trip also joins surrogate pairs, which JSON (a subset of YAML) uses to escape emoji.
        try:
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            message = "the string contains a lone surrogate"
            raise yaml.MarkedYAMLError(problem=message, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen_keys = set()
        for key_node, _ in node.value:
            if not isinstance(key_node.value, str):
                continue
            if key_node.value in seen_keys:
                message = f"the key {key_node.value!r} is duplicated"
                raise yaml.MarkedYAMLError(problem=message, problem_mark=key_node.start_mark)
            seen_keys.add(key_node.value)
        return super().construct_mapping(node, deep)


def _load_yaml(text: str, file_name: str) -> Any:
    try:
        return yaml.load(text, _StringScalarLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        reason = getattr(error, "problem", None) or str(error).partition("\n")[0]
        hint = "Indent with spaces, and quote text that starts with a symbol or contains ': '."
        problem = Problem("card", f"YAML: {reason}", hint, file_name, mark.line + 1 if mark else None)
        raise KcurError(f"Cannot read {file_name}.", [problem]) from None


def dump_yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=1000)


def parse_card(text: str) -> Card:
    try:
        return msgspec.convert(_load_yaml(text, CARD_FILE) or {}, Card)
    except msgspec.ValidationError as error:
        hint = (
            f"Quote text that contains ': '. The keys of a card are: {', '.join(Card.__struct_fields__)}. "
            f"The keys of a source are: {', '.join(Attribution.__struct_fields__)}."
        )
        raise KcurError(f"Cannot read {CARD_FILE}.", [Problem("card", str(error), hint, CARD_FILE)]) from None


def parse_readme_header(readme: str) -> dict[str, Any]:
    """Return the YAML front matter of a README, or an empty dict if it has none."""
    match = re.match(r"\s*---\n(.*?)\n---", readme.replace("\r\n", "\n"), re.DOTALL)
    header = _load_yaml(match[1], README_FILE) if match else None
    return header if isinstance(header, dict) else {}


def read_card_text(directory: Path, manifest: Manifest) -> str:
    """Read a curriculum's `card.yaml`. If the file does not exist, return an inferred or a blank card."""
    card_path = resolve_safe_path(directory, CARD_FILE)
    if card_path.exists():
        return read_text(card_path, MAX_CARD_BYTES)
    if not manifest.upstream_repo:
        return render_card_template(directory, [])
    readme_path = resolve_safe_path(directory, README_FILE)
    return infer_card_text(manifest, read_text(readme_path) if readme_path.exists() else "")


def infer_card_text(manifest: Manifest, readme: str) -> str:
    """Generate `card.yaml` for a Kernel RLM release, which has none, from its manifest and README text."""
    header = parse_readme_header(readme)
    upstream_repo = manifest.upstream_repo or ""
    source = {
        "title": upstream_repo,
        "authors": upstream_repo.rpartition("/")[0] or None,
        "url": f"https://huggingface.co/datasets/{upstream_repo}",
        "license": _unwrap_single_item(header.get("license")),
        "revision": manifest.upstream_revision,
        "configs": list(manifest.configs),
    }
    return dump_yaml(
        {
            "pretty_name": _unwrap_single_item(header.get("pretty_name")) or f"Tasks from {upstream_repo}",
            "license": source["license"],
            "sources": [source],
            "changes": ["Tasks were selected from the source and put in order."],
        }
    )


def _unwrap_single_item(value: object) -> object:
    """Unwrap a list with one item, which the Hub accepts wherever it accepts a string."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def render_card_template(directory: Path, attributions: list[Attribution | None]) -> str:
    """Return a `card.yaml` for the user to complete.

    Args:
        directory: The curriculum's directory, whose name is the default `pretty_name`.
        attributions: The sources of the initial configs, with None for an unknown source. If all are known,
            the template asks for no source, and for no license if they have the same one.
    """
    all_sources_known = bool(attributions) and None not in attributions
    licenses = {attribution.license for attribution in attributions if attribution}
    common_license = licenses.pop() if all_sources_known and len(licenses) == 1 else None
    pretty_name = directory.resolve().name.encode(errors="replace").decode() or None
    sections = [
        "# kcur build generates the dataset card from this file and from the data.\n",
        dump_yaml({"pretty_name": pretty_name}),
        dump_yaml({"license": common_license})
        if common_license
        else "license:       # a Hub license id, such as cc-by-4.0\n",
        "description:   # optional\n",
        "sources: []    # the sources of the first config are recorded in manifest.json\n"
        if all_sources_known
        else _SOURCES_TEMPLATE,
        "changes: []    # your changes to the sources; kcur adds those made by select and patch\n",
    ]
    return "".join(sections)
