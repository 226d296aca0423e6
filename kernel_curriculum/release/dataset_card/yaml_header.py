"""The card's YAML header, from which the Hub and `datasets` read each config's path and schema."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from ...curriculum.layout import DERIVED_CONFIGS, get_parquet_path
from ...curriculum.metadata.card import Card
from ...curriculum.metadata.licenses import normalize_license_id
from ...curriculum.rows.column_types import ColumnType
from ..parquet.table_writer import TableInfo
from .markdown import collapse_whitespace

_DEFAULT_TAGS = ["code", "cuda", "gpu-kernels", "pytorch", "kernel-curriculum"]
_UNQUOTED_STRING_PATTERN = re.compile(r"[A-Za-z_][\w./ -]*", re.ASCII)


class _QuotingDumper(yaml.SafeDumper):
    """Quotes every string that does not match `_UNQUOTED_STRING_PATTERN`.

    PyYAML writes YAML 1.1, but the Hub reads YAML 1.2, in which an unquoted `1e3` is a number.
    """

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, str) and not _UNQUOTED_STRING_PATTERN.fullmatch(data):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        return super().represent_data(data)


def render_yaml_header(card: Card, tables: Mapping[str, TableInfo]) -> str:
    configs: list[dict[str, Any]] = [
        {"config_name": name, "data_files": get_data_files(name)} for name in tables
    ]
    # With several task configs there is no default, so that `load_dataset` requires a name.
    if len(tables.keys() - DERIVED_CONFIGS) == 1:
        configs[0]["default"] = True
    metadata = {
        "pretty_name": collapse_whitespace(card.pretty_name or ""),
        "license": normalize_license_id(card.license or ""),
        "task_categories": ["text-generation"],
        "tags": list(dict.fromkeys([*_DEFAULT_TAGS, *map(collapse_whitespace, card.tags or ())])),
        "configs": configs,
        "dataset_info": [_build_dataset_info(name, table) for name, table in tables.items()],
    }
    text = yaml.dump(metadata, Dumper=_QuotingDumper, sort_keys=False, allow_unicode=True, width=2**20)
    return f"---\n{text}---"


def get_data_files(config_name: str) -> list[dict[str, str]]:
    """Return a config's `data_files`. The path is exact, because a glob would also match stale shards."""
    return [{"split": "train", "path": get_parquet_path(config_name)}]


def _build_dataset_info(config_name: str, table: TableInfo) -> dict[str, Any]:
    return {
        "config_name": config_name,
        "features": _build_feature(table.row_type)["struct"],
        "splits": [{"name": "train", "num_bytes": table.arrow_bytes, "num_examples": table.row_count}],
        "download_size": table.file_bytes,
        "dataset_size": table.arrow_bytes,
    }


def _build_feature(column_type: ColumnType) -> dict[str, Any]:
    """Return `column_type` in the YAML form of `datasets.Features`."""
    if column_type.item:
        item = _build_feature(column_type.item)
        return {"list": item.get("dtype") or item.get("struct") or item}
    if column_type.kind == "struct":
        fields = column_type.fields.items()
        return {"struct": [{"name": name, **_build_feature(field_type)} for name, field_type in fields]}
    return {"dtype": column_type.dtype}
