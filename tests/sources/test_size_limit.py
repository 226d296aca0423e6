"""The size limit, on small files that decode to much more."""

import gzip

import numpy
import pyarrow
import pyarrow.parquet
import pytest

from kernel_curriculum import KcurError
from kernel_curriculum.sources import size_limit
from kernel_curriculum.sources.reader import read_source

MIB = 2**20


def repeat_string(size_bytes, count):
    return pyarrow.DictionaryArray.from_arrays(numpy.zeros(count, "int32"), ["x" * size_bytes])


def write_parquet(path, column, **options):
    pyarrow.parquet.write_table(pyarrow.table({"code": column}), path, compression="zstd", **options)
    return path


@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize("nesting", ["none", "list", "struct"])
def test_read_source_rejects_dictionary_that_decodes_to_20_gib(tmp_path, nesting, store_schema):
    column = repeat_string(MIB // 2, 40_960)
    if nesting == "list":
        column = pyarrow.ListArray.from_arrays([0, len(column)], column)
    elif nesting == "struct":
        column = pyarrow.StructArray.from_arrays([column], ["text"])
    path = write_parquet(tmp_path / "a.parquet", column, store_schema=store_schema, write_statistics=False)
    assert path.stat().st_size < 50_000
    with pytest.raises(KcurError, match=r"a\.parquet takes the source over the limit of 8 GiB"):
        read_source(path)


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(size_limit, "MAX_SOURCE_BYTES", 4 * MIB)
    monkeypatch.setattr(size_limit, "_MAX_BATCH_BYTES", MIB)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (pyarrow.nulls(100_000, pyarrow.string()), {}),
        (pyarrow.array([[0] * 200_000]), {}),
        (pyarrow.array([b"x" * 8192] * 1000, pyarrow.binary(8192)), {}),
        (pyarrow.array(["x" * 8192] * 1000, pyarrow.large_string()), {}),
        (pyarrow.array(['"' + "x" * 8192 + '"'] * 1000, pyarrow.json_()), {}),
        (pyarrow.array(["x" * 8192] * 1000), {"use_dictionary": False}),
        (
            pyarrow.array(["x" * 8192] * 1000),
            {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
        ),
        (pyarrow.array(["a"] * 5000 + ["x" * 8192] * 1000), {}),
    ],
    ids=["nulls", "long-list", "fixed-size", "large-string", "json", "plain", "delta", "late-entry"],
)
def test_read_source_rejects_parquet_over_limit_in_any_encoding(tmp_path, small_limit, column, options):
    with pytest.raises(KcurError, match="over the limit"):
        read_source(write_parquet(tmp_path / "a.parquet", column, **options))


def test_read_source_accepts_parquet_with_one_long_string(tmp_path, small_limit):
    programs = ["x" * (MIB // 2), *map(str, range(1000))]
    assert [
        task.code for task in read_source(write_parquet(tmp_path / "a.parquet", programs)).tasks
    ] == programs


def test_read_source_applies_limit_to_total_of_shards(tmp_path, small_limit):
    for index in range(2):
        path = write_parquet(tmp_path / f"train-{index}-of-2.parquet", repeat_string(MIB // 4, 10))
        assert len(read_source(path).tasks) == 10
    with pytest.raises(KcurError, match=r"train-1-of-2\.parquet takes the source over the limit"):
        read_source(tmp_path)


def test_read_source_rejects_arrow_dictionary_over_limit(tmp_path):
    table = pyarrow.table({"code": repeat_string(MIB, 20_480)})
    with pyarrow.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write(table)
    with pytest.raises(KcurError, match="over the limit"):
        read_source(tmp_path / "a.arrow")


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
def test_read_source_rejects_gzip_that_expands_to_20_gib(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(size_limit, "_GZIP_RATIO_EXEMPT_BYTES", 4 * MIB)
    path = tmp_path / f"a.{suffix}.gz"
    path.write_bytes(gzip.compress(b" " * MIB) * 20_480)
    with pytest.raises(KcurError, match="expands to more than 200 times its size"):
        read_source(path)


def test_read_source_rejects_gzip_with_too_many_rows(tmp_path, small_limit):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"{}\n" * 100_000))
    with pytest.raises(KcurError, match="over the limit"):
        read_source(tmp_path)
