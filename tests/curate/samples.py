"""Helpers that build small task sets and read the configs that a command wrote."""

import itertools
import json

import pyarrow
import pyarrow.parquet

from kernel_curriculum.findings.record_store import encode_records
from kernel_curriculum.findings.records import Environment
from tests.curricula import CARD_YAML, write_card
from tests.support import make_program, make_record, write_jsonl

OPS = ["tanh", "sin", "cos", "atan", "erf", "sigmoid", "abs", "sinc"]


def make_chain_program(*ops, **program_options):
    """Return a program that applies the torch functions `ops` in order."""
    expression = "x"
    for op in ops:
        expression = f"torch.{op}({expression})"
    return make_program(f"return {expression} * 3", **program_options)


def make_rows(count, *, prefix="t", n_ops=2):
    """Return `count` rows with distinct computations. If `prefix` is None, the rows have no `_task_id`."""
    op_sequences = itertools.islice(itertools.permutations(OPS, n_ops), count)
    return [
        ({"_task_id": f"{prefix}{index}"} if prefix else {})
        | {"ops": json.dumps([f"torch.{op}" for op in ops]), "code": make_chain_program(*ops)}
        for index, ops in enumerate(op_sequences)
    ]


def make_row_record(row, **fields):
    return make_record(row["_task_id"], row["code"], **fields)


def make_gpu_environment(gpu_name):
    return Environment(device="cuda", gpu=gpu_name, torch="2", python="3", kcur="0")


def write_source(directory, rows, name="source"):
    return write_jsonl(directory / f"{name}.jsonl", rows)


def encode_parquet(rows):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


def write_records_file(directory, records):
    path = directory / "records.jsonl"
    path.write_bytes(encode_records(records))
    return path


def read_config_rows(directory, config):
    lines = (directory / "original" / f"{config}.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines]


def read_task_ids(directory, config):
    return [row["_task_id"] for row in read_config_rows(directory, config)]


def read_manifest_entry(directory, config):
    return json.loads((directory / "manifest.json").read_text())["configs"][config]


def write_complete_card(directory):
    write_card(directory, CARD_YAML)
