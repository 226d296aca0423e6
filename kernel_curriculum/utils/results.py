"""Conversion of a command's result to plain data."""

import json
import os
from typing import Any

import msgspec


def encode_result(result: object) -> str:
    """Return `result`, which may contain dataclasses, msgspec structs and paths, as one JSON document."""
    return json.dumps(msgspec.to_builtins(result, enc_hook=os.fspath))


def convert_to_dict(result: object) -> dict[str, Any]:
    """Convert a result to the dict that its command prints with `--json`.

    Args:
        result: The result of a function of this package, or a part of one, such as a grade or a problem.

    Returns:
        A copy that contains only dicts, lists, strings, numbers, booleans and None.

    Raises:
        TypeError: `result` is not a result object.
    """
    document = json.loads(encode_result(result))
    if not isinstance(document, dict):
        raise TypeError(f"`result` must be a result object, got {type(result).__name__}.")
    return document
