"""A release's `README.md`. Descriptions and attribution come from `card.yaml`; the rest is computed."""

from collections.abc import Iterator, Mapping

from ...curriculum.layout import TASK_INDEX_CONFIG, VERIFICATION_CONFIG
from ...curriculum.manifest import Manifest
from ...curriculum.metadata.attribution import get_attributions
from ...curriculum.metadata.card import Attribution, Card, get_nonblank_strings
from ...curriculum.metadata.licenses import LICENSE_URLS, normalize_license_id
from ...curriculum.rows.scanner import ConfigSummary
from ..parquet.table_writer import TableInfo
from ..parquet.verification_export import VerificationExport
from .changelog import describe_patches, describe_recipe
from .markdown import (
    escape_paragraphs,
    escape_text,
    format_bullet_list,
    format_config_names,
    format_link,
    format_table,
)
from .overlap import describe_overlap
from .verification_section import render_verification
from .yaml_header import render_yaml_header

_LOADING_TEMPLATE = """\
Always pass the full commit id as `revision`. A branch can move to another commit, and a training run is \
reproducible only with the same tasks in the same order.

```python
import kernel_curriculum

tasks = kernel_curriculum.load("OWNER/NAME", "{name}", revision="FULL_COMMIT_ID")
```

`load` checks the downloaded files against the hashes in that commit's `manifest.json`. The `datasets` \
library reads the same rows without that check. If its request to the Hub fails, it can return the cached \
rows of another revision.

```python
from datasets import load_dataset

tasks = load_dataset("OWNER/NAME", name="{name}", split="train", revision="FULL_COMMIT_ID")
```

To download the original JSONL file, byte for byte:

```sh
kcur download --repo-id OWNER/NAME --revision FULL_COMMIT_ID --config {name} \\
  --expected-sha256 {sha256} --output {name}.jsonl
```

Many trainers shuffle the data by default. Disable shuffling to keep a config's order."""


def render_readme(
    card: Card,
    manifest: Manifest,
    configs: list[ConfigSummary],
    tables: Mapping[str, TableInfo],
    code_hashes: Mapping[str, list[str]],
    verification: VerificationExport | None,
) -> str:
    """Return the text of the dataset card.

    Args:
        card: The parsed `card.yaml`.
        manifest: The curriculum's manifest.
        configs: The summary of each task config.
        tables: The Parquet file of each config, including the derived configs.
        code_hashes: The code hashes of each config that is checked for overlap, in task order.
        verification: The verification results, or None if the curriculum has no records.
    """
    first_config_name, first_entry = next(iter(manifest.configs.items()))
    blocks = [
        render_yaml_header(card, tables),
        f"# {escape_text(card.pretty_name or '')}",
        *escape_paragraphs(card.description),
        "## Configs",
        *_render_configs(card, configs, code_hashes, is_verified=verification is not None),
        "## Verification",
        *render_verification(verification),
        "## Loading",
        _LOADING_TEMPLATE.format(name=first_config_name, sha256=first_entry.jsonl_sha256),
        "## Sources and license",
        *_render_attributions(card, manifest),
        "## Changes made",
        format_bullet_list(_describe_changes(card, manifest)),
    ]
    return "\n\n".join(blocks) + "\n"


def _render_configs(
    card: Card, configs: list[ConfigSummary], code_hashes: Mapping[str, list[str]], *, is_verified: bool
) -> Iterator[str]:
    yield (
        "Each config is an ordered list of tasks in a single `train` split. "
        "The `code` column contains each task's PyTorch reference program."
    )
    rows: list[list[str | int]] = [
        [f"`{config.name}`", config.rows, *config.levels.values(), f"`{config.jsonl_sha256}`"]
        for config in configs
    ]
    yield format_table(["config", "tasks", "L1", "L2", "L3", "no level", "SHA-256 of the JSONL"], rows)
    yield (
        "A task's level is determined by the number of operators in its `ops` list: one for L1, two for L2, "
        "and three to five for L3. These are not KernelBench's levels."
    )
    if notes := [f"`{name}`: {escape_text(note)}" for name, note in (card.notes or {}).items() if note]:
        yield format_bullet_list(notes)
    if overlaps := list(describe_overlap(code_hashes)):
        yield "**These configs overlap, so they are not a train and test split:**"
        yield format_bullet_list(overlaps)
    sentences = [
        f"The additional config `{TASK_INDEX_CONFIG}` lists each task's position, code hash and level."
    ]
    if is_verified:
        sentences.append(f"The config `{VERIFICATION_CONFIG}` lists each task's verification results.")
    yield " ".join(sentences)


def _render_attributions(card: Card, manifest: Manifest) -> Iterator[str]:
    yield f"License: {_format_license(card.license or '')}. The tasks come with no warranty."
    configs_by_attribution: dict[str, list[str]] = {}
    for config_name in manifest.configs:
        for attribution in filter(None, get_attributions(config_name, manifest, card)):
            configs_by_attribution.setdefault(_format_attribution(attribution), []).append(config_name)
    yield format_bullet_list(
        f"{attribution_text} Used in {format_config_names(dict.fromkeys(config_names))}."
        for attribution_text, config_names in configs_by_attribution.items()
    )


def _format_attribution(attribution: Attribution) -> str:
    title = format_link(attribution.title or "", attribution.url)
    authors = escape_text(", ".join(get_nonblank_strings(attribution.authors)))
    license_link = _format_license(attribution.license or "")
    revision = escape_text(attribution.revision) if attribution.revision else "unknown (not recorded)"
    note = escape_text(attribution.note or "")
    return f"{title}, by {authors}, under {license_link}. Revision {revision}. {note}".rstrip()


def _format_license(license_name: str) -> str:
    return format_link(license_name, LICENSE_URLS.get(normalize_license_id(license_name)))


def _describe_changes(card: Card, manifest: Manifest) -> Iterator[str]:
    yield from map(escape_text, get_nonblank_strings(card.changes))
    for config_name, entry in manifest.configs.items():
        if sentences := describe_recipe(entry.extra.get("recipe")):
            yield "\n  - ".join([f"`{config_name}`:", *map(escape_text, sentences)])
    yield from map(escape_text, describe_patches(manifest))
    yield (
        "Each file in `original/` was converted to Parquet with the same rows, columns and order. "
        "In Parquet, a key that a row omits reads as null, and an integer in a column of floats reads as "
        "the equal float."
    )
