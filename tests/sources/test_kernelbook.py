"""Conversion of KernelBook rows. Each converted program is run, and must return the original's result."""

import pytest

from kernel_curriculum import build, select
from kernel_curriculum.curate.similarity.fingerprint import compute_fingerprint
from kernel_curriculum.curate.similarity.matching import find_matches
from kernel_curriculum.sources.reader import read_source
from tests.curate.samples import read_config_rows, write_complete_card, write_source
from tests.support import make_program

torch = pytest.importorskip("torch")

PROGRAM_TEMPLATE = """\
import torch
from torch import nn
{preamble}

class {class_name}(nn.Module):
    "A Model that scales."

    def __init__(self, width, shift=1.0, *, gain=1.0):
        {super_call}.__init__()
        self.width, self.shift, self.gain = width, shift, gain

    def forward(self, x):
        return x * self.gain + self.shift + {width}


def get_inputs():
    return [torch.ones([4, 4])]


def get_init_inputs():
    return {init_inputs}
"""


def make_kernelbook_row(
    init_inputs, *, class_name="Scale", preamble="", super_call="super()", width="self.width", uuid=7
):
    code = PROGRAM_TEMPLATE.format(
        class_name=class_name, preamble=preamble, super_call=super_call, width=width, init_inputs=init_inputs
    )
    return {"uuid": uuid, "entry_point": class_name, "python_code": code, "licenses": ["MIT"]}


def run_program(code):
    """Return the first element of the program's output."""
    namespace = {}
    exec(code, namespace)
    model = namespace["Model"](*namespace["get_init_inputs"]())
    return model(*namespace["get_inputs"]())[0, 0].item()


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (make_kernelbook_row("[[10], {}]"), 12),
        (make_kernelbook_row("[[], {'gain': 100, 'width':\n        10}]"), 111),
        (make_kernelbook_row("[[10, 5], {'gain': 100}]"), 115),
        (
            make_kernelbook_row("[[10], {'gain': 100}]", class_name="Model", super_call="super(Model, self)"),
            111,
        ),
        (make_kernelbook_row("[[10], {'gain': 100}]", super_call="super(self.__class__, self)"), 111),
        (
            make_kernelbook_row(
                "[[10], {}]", preamble="class Model:\n    offset = 1000", width="Model.offset"
            ),
            1002,
        ),
        (make_kernelbook_row("[10, 5]"), 16),
        (make_kernelbook_row("(list([10]), dict(gain=100))"), 111),
        (
            make_kernelbook_row(
                "[[], {'width': _mock_config(size=10, block=_mock_layer)}]",
                preamble="from _paritybench_helpers import _mock_config, _mock_layer, _fails_compile",
                width="self.width.size + self.width['block']()(-x) + self.width.block(4, 2).out_features",
            ),
            14,
        ),
    ],
)
def test_converted_program_returns_original_result(tmp_path, row, expected):
    [task] = read_source(write_source(tmp_path, [row])).tasks
    assert run_program(task.code) == expected
    assert (task.id, task.row["licenses"]) == ("7", ["MIT"])
    assert "A Model that scales" in task.code and "_paritybench_helpers" not in task.code


def test_conversion_keeps_import_of_unsupported_helper(tmp_path):
    preamble = "from _paritybench_helpers import patch_functional\npatch_functional()"
    row = make_kernelbook_row("[[1], {}]", preamble=preamble)
    with pytest.raises(ModuleNotFoundError, match="_paritybench_helpers"):
        run_program(read_source(write_source(tmp_path, [row])).tasks[0].code)


def test_converted_program_has_same_fingerprint_as_standard_form(tmp_path):
    [task] = read_source(write_source(tmp_path, [make_kernelbook_row("[[10], {'gain': 3}]")])).tasks
    standard_fingerprint = compute_fingerprint(make_program("return x * 2 + 1 + 5"))
    assert find_matches([compute_fingerprint(task.code)], [standard_fingerprint]) == [0]


@pytest.fixture
def curriculum_directory(tmp_path):
    """A curriculum whose config `book` was selected from two KernelBook rows."""
    rows = [
        make_kernelbook_row("[[1], {}]", uuid=1),
        make_kernelbook_row("[[2], {}]", uuid=2) | {"licenses": ["MIT", "Zlib"]},
    ]
    select(write_source(tmp_path, rows), "book", folder=tmp_path / "curriculum")
    return tmp_path / "curriculum"


def test_select_keeps_license_column(curriculum_directory):
    rows = read_config_rows(curriculum_directory, "book")
    assert [row["licenses"] for row in rows] == [["MIT"], ["MIT", "Zlib"]]


def test_read_source_does_not_convert_selected_rows_again(curriculum_directory):
    source = read_source(curriculum_directory / "original/book.jsonl")
    assert [run_program(task.code) for task in source.tasks] == [3, 4]
    assert source.origin.converted == 0


def test_dataset_card_counts_licenses_and_converted_programs(curriculum_directory):
    write_complete_card(curriculum_directory)
    card = (build(curriculum_directory).output / "README.md").read_text().replace("\\", "")
    assert "MIT (2 tasks), Zlib (1 task)" in card and "Rewrote the code of 2 tasks" in card
