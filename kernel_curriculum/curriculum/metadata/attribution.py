"""Resolution of the sources of each config, such that no task is attributed to the wrong source.

Attributions are stored in two files. Those in `card.yaml` are written by the user and apply to a config's
name. Those in a manifest entry's `sources` apply to its contents, and `add --replace` discards them.
"""

import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any

import msgspec
from msgspec.structs import replace

from ...errors import KcurError, Problem
from ..layout import CARD_FILE, MANIFEST_FILE
from ..manifest import RESTORE_MANIFEST_HINT, Manifest
from .card import Attribution, Card, get_nonblank_strings
from .licenses import LICENSE_URLS, normalize_license_id
from .provenance import get_current_patches, parse_patches

_REQUIRED_FIELDS = ("title", "authors", "license")


def get_attributions(config_name: str, manifest: Manifest, card: Card) -> list[Attribution | None]:
    """Return the sources of a config. None in the list represents tasks whose source is unknown."""
    card_sources = [source for source in card.sources or () if config_name in (source.configs or ())]
    source_by_title = {source.title: source for source in card.sources or ()}
    manifest_sources = [
        source_by_title.get(source) if isinstance(source, str) else source
        for source in _read_manifest_sources(config_name, manifest)
    ]
    sources: list[Attribution | None] = manifest_sources or [_get_default_source(card)]
    if card_sources:
        # A source in the card overrides a source with the same title in the manifest.
        card_titles = {source.title for source in card_sources}
        sources = [source for source in manifest_sources if source and source.title not in card_titles]
        sources += card_sources
    return [source and replace(source, configs=None) for source in sources]


def get_inherited_attributions(config_name: str, manifest: Manifest, card: Card) -> list[Attribution | None]:
    """Return the attributions for tasks that are copied from a config. An incomplete one becomes None.

    Each note lists this curriculum's changes, because CC BY requires that earlier changes stay indicated.
    """
    changes = get_nonblank_strings(card.changes)
    if patches := get_current_patches(parse_patches(manifest.configs[config_name].extra.get("patches"))):
        changes.append(f"Tasks repaired or dropped: {len(patches):,}.")
    history = f"By way of {card.pretty_name}, which changed: {' '.join(changes)}" if changes else None
    return [
        replace(attribution, note=" ".join(filter(None, (attribution.note, history))) or None)
        if attribution and not _get_missing_fields(attribution)
        else None
        for attribution in get_attributions(config_name, manifest, card)
    ]


def build_manifest_sources(
    attributions: Sequence[Attribution | None], manifest: Manifest, card: Card
) -> list[Any]:
    """Return the JSON value of `sources` for a new config. It is empty if the card alone is sufficient."""
    if any(attributions):
        unique_encoded_sources = dict.fromkeys(
            msgspec.json.encode(attribution and replace(attribution, configs=None))
            for attribution in attributions
        )
        return [msgspec.json.decode(encoded_source) for encoded_source in unique_encoded_sources]
    default_source = _get_default_source(card)
    existing_titles = {
        attribution.title
        for config_name in manifest.configs
        for attribution in get_attributions(config_name, manifest, card)
        if attribution
    }
    # If the curriculum has other sources too, the card's default source may be wrong for the new tasks.
    is_ambiguous = default_source and default_source.title and existing_titles - {default_source.title}
    return [None] if is_ambiguous else []


def find_attribution_problems(manifest: Manifest, card: Card) -> Iterator[Problem]:
    """Yield the problems in `card` that prevent the curriculum from being built."""
    if not get_nonblank_strings(card.pretty_name):
        yield _make_problem("pretty_name is blank", "Set it to the title of the dataset.")
    if (license_id := normalize_license_id(card.license or "")) not in LICENSE_URLS:
        suggestions = get_close_matches(license_id, LICENSE_URLS, 2) or ["cc-by-4.0", "apache-2.0"]
        message = f"license {card.license!r} is not a Hub license id" if license_id else "license is blank"
        yield _make_problem(message, f"Use an id such as {' or '.join(suggestions)}, or `other`.")
    used_sources: list[Attribution] = []
    for config_name in manifest.configs:
        attributions = get_attributions(config_name, manifest, card)
        used_sources += [source for source in attributions if source and source not in used_sources]
        if None in attributions:
            yield _make_unknown_source_problem(config_name, manifest, card)
    for source in used_sources:
        yield from _find_source_problems(source)
    referenced_configs = [
        *(card.notes or ()),
        *(config_name for source in card.sources or () for config_name in source.configs or ()),
    ]
    for config_name in dict.fromkeys(referenced_configs):
        if config_name not in manifest.configs:
            hint = f"Choose from: {', '.join(manifest.configs)}."
            yield _make_problem(f"there is no config named {config_name!r}", hint)


def _find_source_problems(source: Attribution) -> Iterator[Problem]:
    if source.url and not re.match(r"https?://", source.url):
        message = f"the url {source.url!r} is not an HTTP or HTTPS URL"
        yield _make_problem(message, "Start it with https://, or leave it blank.")
    if missing_fields := _get_missing_fields(source):
        subject = f"the source {source.title!r}" if source.title else "a source"
        message = f"{subject} lacks its {', '.join(missing_fields)}"
        yield _make_problem(message, "Fill in the missing fields under `sources`.")


def _make_unknown_source_problem(config_name: str, manifest: Manifest, card: Card) -> Problem:
    card_titles = {source.title for source in card.sources or ()}
    for source in _read_manifest_sources(config_name, manifest):
        if isinstance(source, str) and source not in card_titles:
            message = f"the config {config_name} is attributed to {source!r}, which is not listed"
            return _make_problem(message, "Restore that source under `sources`.")
    return _make_problem(
        f"no source is named for the tasks of config {config_name}",
        "Under `sources`, add their source with its title, authors, url and license, "
        f"and the line `configs: [{config_name}]`.",
    )


def _make_problem(message: str, hint: str) -> Problem:
    return Problem("attribution", message, hint, CARD_FILE)


def _get_default_source(card: Card) -> Attribution | None:
    sources = card.sources or []
    return sources[0] if len(sources) == 1 and sources[0].configs is None else None


def _get_missing_fields(attribution: Attribution) -> list[str]:
    return [field for field in _REQUIRED_FIELDS if not get_nonblank_strings(getattr(attribution, field))]


def _read_manifest_sources(config_name: str, manifest: Manifest) -> list[Attribution | str | None]:
    """Return a manifest entry's `sources`. A string is the title of a source in the card."""
    sources = manifest.configs[config_name].extra.get("sources", [])
    try:
        return msgspec.convert(sources, list[Attribution | str | None])
    except msgspec.ValidationError as error:
        message = f"configs.{config_name}.sources: {error}"
        problem = Problem("manifest", message, RESTORE_MANIFEST_HINT, MANIFEST_FILE)
        raise KcurError(f"Cannot use {MANIFEST_FILE}.", [problem]) from None
