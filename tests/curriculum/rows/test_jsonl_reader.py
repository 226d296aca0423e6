import codecs
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_curriculum.curriculum.rows.jsonl_reader import (
    MAX_LINE_BYTES,
    MAX_PROBLEMS,
    find_encoding_error,
    iter_batches,
    iter_lines,
    read_rows,
)
from kernel_curriculum.utils.strict_json import InvalidJsonError
from tests.curricula import capture_error

ROWS = [{"code": "a\u2028b\x85c"}, {"code": "é", "late": "2024-01-02"}]
VALID_JSONL = b"".join(json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in ROWS)


def parse_rows(data, file_name="rows.jsonl"):
    return read_rows(io.BytesIO(data), file_name)


@pytest.mark.parametrize(
    "data",
    [
        VALID_JSONL,
        codecs.BOM_UTF8 + VALID_JSONL,
        codecs.BOM_UTF8 + b"\n" + VALID_JSONL,
        VALID_JSONL.replace(b"\n", b"\r\n"),
        VALID_JSONL.replace(b"\n", b"\n \t\r\n\n"),
        VALID_JSONL.rstrip(),
    ],
)
def test_read_rows_accepts_bom_crlf_or_blank_lines(data):
    assert list(parse_rows(data).values()) == ROWS


def test_iter_batches_preserves_numbered_raw_lines_across_batches():
    lines = [b'{"n": %d, "pad": "%s"}\r\n' % (index, b"x" * 5000) for index in range(600)]
    rows = [
        row for batch in iter_batches(io.BytesIO(b"\n".join(lines)), "f", []) for row in batch.iter_rows()
    ]
    assert [row.raw_line for row in rows] == lines
    assert [row.line_number for row in rows] == list(range(1, 1200, 2))


@pytest.mark.parametrize(
    ("line", "code", "expected_message"),
    [
        (b'{"a": 1, "a": 2}', "duplicate-key", "'a'"),
        (b'{"a": [{"b": 1, "\\u0062": 1}]}', "duplicate-key", "'b'"),
        (b'{"a": 1, "a": "\\u003a"}', "duplicate-key", "'a'"),
        (b'{"a": {"b": NaN}}', "nonfinite-number", "'a.b'"),
        (b'{"a": -Infinity}', "nonfinite-number", "'a'"),
        (b'{"a": 1e999}', "nonfinite-number", "'a'"),
        (b'{"a": "\\ud800"}', "lone-surrogate", "'a'"),
        (b'{"a": "\xe9"}', "encoding", "UTF-8"),
        (b'{"a": 1} {"a": 2}', "not-json", "character 10"),
        (b'{"a": "cut', "not-json", "character"),
        (b'"text"', "not-json", "not a JSON object"),
        pytest.param(b'{"a": %s}' % (b"9" * 5000), "not-json", "digits", id="digits"),
        pytest.param(b'{"a": %s}' % (b"[" * 100_000), "too-deep", "32", id="deep"),
    ],
)
def test_read_rows_reports_location_of_invalid_line(line, code, expected_message):
    [problem] = capture_error(parse_rows, b'{"a": 0}\n\n' + line + b'\n{"a": 0}\n', "f.jsonl").problems
    assert (problem.code, problem.file, problem.line) == (code, "f.jsonl", 3)
    assert expected_message in problem.message


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (json.dumps(ROWS, indent=2).encode(), "not JSONL"),
        (VALID_JSONL.decode().encode("utf-16"), "not UTF-8"),
        (gzip.compress(VALID_JSONL, mtime=0), "uncompressed"),
        (VALID_JSONL.replace(b"\n", b"\r"), "bare CR"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
    ],
)
def test_read_rows_reports_one_problem_for_other_file_format(data, expected_message):
    [problem] = capture_error(parse_rows, data).problems
    assert expected_message in str(problem)


def test_read_rows_stops_at_line_length_limit():
    [problem] = capture_error(parse_rows, b'{}\n{"a": "' + b"x" * MAX_LINE_BYTES + b'"}\n').problems
    assert (problem.code, problem.line) == ("line-too-long", 2)


def test_read_rows_stops_at_max_problems():
    problems = capture_error(parse_rows, b"prose\n" * 500_000).problems
    assert len(problems) == MAX_PROBLEMS + 1


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=3), children, max_size=3)
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(st.dictionaries(st.text(max_size=3), JSON_VALUES), min_size=1, max_size=3), st.booleans())
def test_batch_canonical_json_matches_standard_library(rows, ensure_ascii):
    data = "\n".join(json.dumps(row, ensure_ascii=ensure_ascii) for row in rows).encode()
    [batch] = iter_batches(io.BytesIO(data), "f", [])
    assert repr(batch.rows) == repr(rows)
    assert batch.canonical_json.decode() == json.dumps(
        rows, sort_keys=True, separators=(",", ":"), ensure_ascii=False
    )


def test_batch_canonical_json_matches_standard_library_at_every_float_magnitude():
    rows = [
        {"x": sign * mantissa * 10.0**exponent}
        for exponent in range(-25, 25)
        for mantissa in (1, 9.87)
        for sign in (1, -1)
    ]
    [batch] = iter_batches(io.BytesIO("\n".join(map(json.dumps, rows)).encode()), "f", [])
    assert batch.canonical_json.decode() == json.dumps(rows, separators=(",", ":"))


def test_iter_lines_yields_undecoded_nonblank_lines():
    file = io.BytesIO(codecs.BOM_UTF8 + b'[1]\r\n \n{"truncated')
    assert list(iter_lines(file)) == [(1, b"[1]\r\n"), (3, b'{"truncated')]


def test_iter_lines_raises_when_line_exceeds_max_line_bytes():
    with pytest.raises(InvalidJsonError) as exception_info:
        list(iter_lines(io.BytesIO(b"{}\n" + b"x" * 2**22), max_line_bytes=2**21))
    assert (exception_info.value.code, exception_info.value.line_number) == ("line-too-long", 2)


@pytest.mark.parametrize(
    ("raw_line", "expected_code"),
    [("{}".encode("utf-16"), "encoding"), (b"{}\r{}\r", "not-jsonl"), (b"{}\r\n", None)],
)
def test_find_encoding_error_detects_utf16_or_bare_cr(raw_line, expected_code):
    error = find_encoding_error(raw_line)
    assert (error and error.code) == expected_code
