"""Finds credentials in a release by their providers' formats. Entropy is not used: a release has hashes."""

import codecs
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from struct import pack
from typing import NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from ...curriculum.layout import CARD_FILE, MANIFEST_FILE
from ...curriculum.metadata.card import parse_card
from ...errors import Problem
from ...utils.files import hash_bytes

# The characters between a variable's name and its value.
_SEPARATOR = r"(?:\W|\\[nrt]){1,12}"
# Each pattern must be valid in both Python and RE2, and must also match the JSON encoding of its secret.
SECRET_PATTERNS = {
    "a Hugging Face token": r"(?:hf|api_org)_[A-Za-z0-9]{30,}|hf_(?:oauth|jwt)_[\w.-]{30,}",
    "a GitHub token": r"gh[oprsu]_[A-Za-z0-9]{36,}|github_pat_\w{50,}",
    "a GitLab token": r"glpat-[\w-]{20,}",
    "an Anthropic key": r"sk-ant-[\w-]{32,}",
    "an OpenRouter key": r"sk-or-v1-[0-9a-f]{64}",
    "an OpenAI-style key": r"sk-(?:proj|svcacct|admin)-[\w-]{32,}|sk-[A-Za-z0-9]{32,}",
    "a Google key": r"AIza[\w-]{35}|GOCSPX-[\w-]{28}",
    "an AWS access key": r"A[KS]IA[A-Z0-9]{16}\b",
    "an AWS secret key": "(?:aws_secret_access_key|AWS_SECRET_ACCESS_KEY)"
    + _SEPARATOR
    + r"[A-Za-z0-9/+\\]{40,}",
    "a Weights & Biases key": r"wandb_v1_\w{40,}|(?:WANDB_API_KEY|login\(key)" + _SEPARATOR + "[0-9a-f]{40}",
    "an NVIDIA key": r"nvapi-[\w-]{50,}",
    "a Groq key": r"gsk_[A-Za-z0-9]{48,}",
    "an xAI key": r"xai-[A-Za-z0-9]{60,}",
    "a Replicate token": r"r8_[A-Za-z0-9]{37,}",
    "a Slack token": r"xox[abeprs]-[0-9][A-Za-z0-9-]{16,}",
    "a Slack webhook": r"hooks\.slack\.com\\?/services\\?/T\w+\\?/B\w+\\?/\w{20,}",
    "a Stripe key": r"[rs]k_live_[A-Za-z0-9]{20,}",
    "a PyPI token": r"pypi-AgE[\w-]{50,}",
    "an npm token": r"npm_[A-Za-z0-9]{36,}",
    "a Docker token": r"dckr_pat_[\w-]{27,}",
    # Includes the start of the key's body, so that each key has its own fingerprint.
    "a private key": r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----[^-]{0,256}",
}
_MAX_PROBLEM_COUNT = 100
_CHUNK_BYTES = 4 * 2**20

_ANY_SECRET = "|".join(SECRET_PATTERNS.values())
# A match after a letter or digit is the end of a word, unless that character ends an escape: \n or %3D.
_SECRET_REGEX = re.compile(
    rf"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{{2}})|(?=-))(?:{_ANY_SECRET})", re.ASCII
)
# A line is decoded only if its raw bytes match, or if it escapes a character that can occur in a secret.
_PREFILTER_PATTERN = rf"{_ANY_SECRET}|\\u00(?:[24-7][0-9a-fA-F]|3[0-9aAdD])"


class SecretMatch(NamedTuple):
    secret: str
    line_number: int | None
    key_path: str
    """The dotted path of the key whose value contains the secret, or "" for a match in plain text."""


def find_secret_problems(
    directory: Path, paths: Iterable[str], allowed_fingerprints: Collection[str] = ()
) -> list[Problem]:
    """Return a problem for the first occurrence of each secret in each of `paths`, relative to `directory`.

    A problem contains the secret's fingerprint and never the secret itself.
    """
    problems = (
        problem for path in paths for problem in _iter_file_problems(directory, path, allowed_fingerprints)
    )
    return list(islice(problems, _MAX_PROBLEM_COUNT))


def compute_fingerprint(secret: str) -> str:
    return hash_bytes(secret.encode())[:16]


def _iter_file_problems(
    directory: Path, path: str, allowed_fingerprints: Collection[str]
) -> Iterator[Problem]:
    seen_secrets = set()
    for secret, line_number, key_path in _iter_file_matches(directory, path):
        if secret in seen_secrets:
            continue
        seen_secrets.add(secret)
        if (fingerprint := compute_fingerprint(secret)) in allowed_fingerprints:
            continue
        kind = next(
            kind for kind, pattern in SECRET_PATTERNS.items() if re.fullmatch(pattern, secret, re.ASCII)
        )
        subject = repr(_redact_secrets(key_path)) if key_path else "the text"
        message = f"{subject} contains what looks like {kind}"
        hint = (
            f"Revoke it, remove it and build again. If it is not a secret, pass --allow-secret {fingerprint}"
        )
        yield Problem("credential", message, hint, _redact_secrets(path), line_number)


def _redact_secrets(text: str) -> str:
    return _SECRET_REGEX.sub("<redacted>", text)


def _iter_file_matches(directory: Path, path: str) -> Iterator[SecretMatch]:
    if path.endswith(".parquet"):
        return  # A Parquet file contains only data from the release's JSONL files.
    if path.endswith(".jsonl"):
        for line_number, raw_line in _iter_matching_lines(directory / path):
            try:
                row = msgspec.json.decode(raw_line)
            except (msgspec.DecodeError, ValueError):  # Only the configs' files are validated as JSON.
                row = raw_line.decode(errors="replace")
            yield from _iter_value_matches(row, line_number)
        return
    text = (directory / path).read_text("utf-8-sig", "replace")
    for match in _SECRET_REGEX.finditer(text):
        yield SecretMatch(match[0], text.count("\n", 0, match.start()) + 1, "")
    if path == MANIFEST_FILE:
        yield from _iter_value_matches(msgspec.json.decode(text), None)
    elif path == CARD_FILE:
        yield from _iter_value_matches(msgspec.to_builtins(parse_card(text)), None)


def _iter_matching_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the bytes of each line that matches `_PREFILTER_PATTERN`.

    Arrow's RE2 tests all patterns in one pass over the bytes, whereas `re` tests them one after another.
    """
    first_line_number = 1
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES) + file.readline():
            # The array is built from buffers because `pa.array` imports pandas.
            buffers = [None, pa.py_buffer(pack("=2q", 0, len(chunk))), pa.py_buffer(chunk)]
            lines = pc.split_pattern(pa.Array.from_buffers(pa.large_binary(), 1, buffers), "\n").flatten()
            for index in pc.indices_nonzero(pc.match_substring_regex(lines, _PREFILTER_PATTERN)).to_pylist():
                yield first_line_number + index, lines[index].as_py().removeprefix(codecs.BOM_UTF8)
            first_line_number += len(lines) - 1


def _iter_value_matches(value: object, line_number: int | None, key_path: str = "") -> Iterator[SecretMatch]:
    if isinstance(value, str):
        yield from (SecretMatch(match[0], line_number, key_path) for match in _SECRET_REGEX.finditer(value))
    elif isinstance(value, list):
        for item in value:
            yield from _iter_value_matches(item, line_number, key_path)
    elif isinstance(value, dict):
        for key, item in value.items():
            # A key is scanned together with its string value, because some patterns start with a name.
            entry = f"{key}: {item}" if isinstance(item, str) else [key, item]
            yield from _iter_value_matches(entry, line_number, f"{key_path}.{key}" if key_path else str(key))
