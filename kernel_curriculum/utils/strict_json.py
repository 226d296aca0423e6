"""A JSON parser that rejects ambiguous documents, and the canonical encoding that is used for hashes."""

import json
import math
from collections import Counter
from typing import Any

from ..errors import Problem

MAX_DEPTH = 32
TOO_DEEP_MESSAGE = f"values are nested more than {MAX_DEPTH} levels deep"
TOO_DEEP_HINT = "Flatten the values, or store them as a string."

JsonObject = dict[str, Any]


class InvalidJsonError(ValueError):
    """The input is not valid JSON, or different JSON parsers would interpret it differently."""

    def __init__(self, code: str, message: str, hint: str, line_number: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.hint = hint
        self.line_number = line_number

    def to_problem(self, file_name: str, line_number: int | None = None) -> Problem:
        """Convert the error to a `Problem`. `line_number` overrides the error's own line number."""
        return Problem(self.code, str(self), self.hint, file_name, line_number or self.line_number)


def encode_canonical_json(value: object) -> bytes:
    """Encode `value` as UTF-8 with sorted keys and no whitespace, as the manifest's hashes require."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def parse_json(text: str) -> Any:
    """Parse one JSON document.

    Raises:
        InvalidJsonError: `text` is malformed, is nested deeper than `MAX_DEPTH`, or contains a duplicate
            key, a NaN, an infinity or a lone surrogate.
    """
    try:
        value = json.loads(text, object_pairs_hook=_build_object)
        _check_value(value, key_path="", depth=0)
    except json.JSONDecodeError as error:
        message = f"not JSON at character {error.colno}: {error.msg.removesuffix(' at')}"
        raise InvalidJsonError("not-json", message, "Correct the JSON syntax.", error.lineno) from None
    except RecursionError:
        raise InvalidJsonError("too-deep", TOO_DEEP_MESSAGE, TOO_DEEP_HINT) from None
    except InvalidJsonError:
        raise
    except ValueError:
        raise InvalidJsonError("not-json", "a number has too many digits", "Store it as a string.") from None
    return value


def check_finite(value: float, key_path: str) -> None:
    if not math.isfinite(value):
        message = f"{key_path!r} is NaN or infinite, which JSON cannot represent"
        raise InvalidJsonError("nonfinite-number", message, "Replace the value with null or a string.")


def _build_object(pairs: list[tuple[str, Any]]) -> JsonObject:
    json_object = dict(pairs)
    if len(json_object) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidJsonError("duplicate-key", f"the key {key!r} is duplicated", "Keep one of its values.")
    return json_object


def _check_value(value: object, key_path: str, depth: int) -> None:
    if isinstance(value, float):
        check_finite(value, key_path)
    elif isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            message = f"{key_path!r} contains the lone surrogate {value[error.start]!a}"
            hint = "Remove it, or restore the other half of the surrogate pair."
            raise InvalidJsonError("lone-surrogate", message, hint) from None
    elif isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise RecursionError
        for item_or_key in value:
            _check_value(item_or_key, key_path, depth + 1)
        if isinstance(value, dict):
            for key, item in value.items():
                _check_value(item, f"{key_path}.{key}" if key_path else key, depth + 1)
