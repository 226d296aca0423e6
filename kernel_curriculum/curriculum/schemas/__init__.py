"""The JSON schemas that ship with the package, and readable messages for their violations."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from jsonschema_rs import Draft202012Validator

SchemaName = Literal["manifest", "task"]

_MAX_MESSAGE_LENGTH = 120


def load_schema(name: SchemaName) -> dict[str, Any]:
    schema: dict[str, Any] = json.loads(Path(__file__).with_name(f"{name}.json").read_bytes())
    return schema


@cache
def get_validator(name: SchemaName) -> "Draft202012Validator":
    # The import is slow, and only a curriculum needs a schema.
    from jsonschema_rs import Draft202012Validator

    return Draft202012Validator(load_schema(name))


def iter_violations(name: SchemaName, value: Any) -> Iterator[tuple[list[str | int], str]]:
    """Yield the key path and a message for each part of `value` that violates the schema `name`."""
    for error in get_validator(name).iter_errors(value):
        location = ".".join(map(str, error.instance_path))
        match error.schema_path[-1]:
            case "not":
                reason = "the value is empty"
            case "pattern" | "maxLength":
                reason = "the value is not a SHA-256 of 64 lower-case hexadecimal digits"
            case _ if len(error.message) < _MAX_MESSAGE_LENGTH:
                reason = error.message
            case _:  # The message starts by quoting the value, which can be an entire program.
                reason = f"…{error.message[-_MAX_MESSAGE_LENGTH // 2 :]}"
        yield error.instance_path, f"{location}: {reason}" if location else reason
