"""The file layout of a curriculum and a release, and the rules for config names."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from ..errors import KcurError

MANIFEST_FILE = "manifest.json"
CARD_FILE = "dataset_card/card.yaml"
RECORDS_FILE = "verification.jsonl"
LOCK_FILE = ".kcur-lock"
PENDING_DIRECTORY = ".kcur-pending"
RELEASE_DIRECTORY = "release"
README_FILE = "README.md"
GITATTRIBUTES_FILE = "original/.gitattributes"
GITATTRIBUTES_CONTENT = (
    b"# The manifest pins these bytes, so git must leave their line endings alone.\n*.jsonl -text\n"
)

TASK_INDEX_CONFIG = "task_index"
VERIFICATION_CONFIG = "verification"
DERIVED_CONFIGS = (TASK_INDEX_CONFIG, VERIFICATION_CONFIG)

MAX_CONFIG_NAME_LENGTH = 100
_CONFIG_NAME_PATTERN = re.compile(r"\w([\w.-]*\w)?", re.ASCII)
_WINDOWS_DEVICE_PATTERN = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?")


def get_jsonl_path(config_name: str) -> str:
    return f"original/{config_name}.jsonl"


def get_parquet_path(config_name: str) -> str:
    return f"data/{config_name}/train.parquet"


def is_reserved_path(relative_path: str) -> bool:
    """Return whether kcur reads or writes this path of a curriculum or release, ignoring case."""
    patterns = (
        MANIFEST_FILE,
        RECORDS_FILE,
        CARD_FILE,
        GITATTRIBUTES_FILE,
        get_jsonl_path("*"),
        get_parquet_path("*"),
        ".kcur-*",
    )
    return any(fnmatchcase(relative_path.lower(), pattern) for pattern in patterns)


def find_config_name_error(name: str, reserved_names: Collection[str] = DERIVED_CONFIGS) -> str | None:
    """Check that `name` is a valid config name on every file system and on the Hub.

    Returns:
        None for a valid name. Otherwise the reason, worded to follow the name in a sentence.
    """
    if not _CONFIG_NAME_PATTERN.fullmatch(name) or ".." in name:
        return "must consist of ASCII letters, digits and _, optionally separated by - or a single ."
    if len(name) > MAX_CONFIG_NAME_LENGTH:
        return f"is longer than {MAX_CONFIG_NAME_LENGTH} characters"
    if name.lower() in reserved_names:
        return "is reserved for a config that `kcur build` generates"
    if _WINDOWS_DEVICE_PATTERN.fullmatch(name.lower()):
        return "is a device name on Windows"
    return None


def check_config_name(name: str) -> None:
    if reason := find_config_name_error(name):
        raise KcurError(f"The config name {name!r} {reason}. Choose another name.")
