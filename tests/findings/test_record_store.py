import codecs

import pytest

from kernel_curriculum import KcurError
from kernel_curriculum.findings.record_store import encode_records, read_records
from tests.support import make_record

ENCODED_RECORDS = encode_records([make_record("a", "1"), make_record("b", "2")])


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + ENCODED_RECORDS.replace(b"\n", b"\r\n\r\n").rstrip(),
        ENCODED_RECORDS + codecs.BOM_UTF8 + ENCODED_RECORDS,
        ENCODED_RECORDS + ENCODED_RECORDS[:50],
    ],
    ids=["bom-crlf-blank-lines", "concatenated-files", "truncated-last-line"],
)
def test_read_records_returns_all_complete_records(tmp_path, data):
    path = tmp_path / "records.jsonl"
    path.write_bytes(data)
    assert encode_records(read_records(path)) == ENCODED_RECORDS


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (ENCODED_RECORDS.replace(b'"format":1', b'"format":2'), "format 2, which is newer"),
        (ENCODED_RECORDS.decode().encode("utf-16"), "not UTF-8"),
        (ENCODED_RECORDS.replace(b"\n", b"\r"), "bare CR"),
        (
            ENCODED_RECORDS[:50] + b"\n" + ENCODED_RECORDS,
            "records.jsonl:1: this is not a verification record",
        ),
    ],
    ids=["newer-format", "utf-16", "bare-cr", "truncated-first-line"],
)
def test_read_records_raises_with_cause_for_malformed_file(tmp_path, data, expected_message):
    path = tmp_path / "records.jsonl"
    path.write_bytes(data)
    with pytest.raises(KcurError, match=expected_message):
        read_records(path)
