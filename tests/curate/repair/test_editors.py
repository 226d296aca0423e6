"""Applies edits to programs in many styles, and runs the edited code."""

import difflib

import pytest

from kernel_curriculum.curate.repair.edits import Edit, InputEdit, WeightEdit, WeightInit
from kernel_curriculum.curate.repair.parsed_source import NotEditableError, ParsedSource
from kernel_curriculum.curate.repair.search import apply_edit
from kernel_curriculum.sources.kernelbook import convert_to_standard_form
from tests.support import make_program

torch = pytest.importorskip("torch")

CHANNEL_EDIT = Edit(InputEdit(scale=4, offset=1, scale_group="channel", offset_group="channel"))
SCALE_EDIT = Edit(InputEdit(scale=4))


def edit_code(code, edit):
    return apply_edit(ParsedSource(code), edit)


def make_weight_edit(*names, **fields):
    return Edit(weights=WeightEdit(inits=tuple(WeightInit(name, 1, **fields) for name in names)))


def load_program(code):
    namespace = {}
    torch.manual_seed(0)
    exec(code, namespace)
    return namespace


def build_model(code):
    namespace = load_program(code)
    return namespace["Model"](*namespace["get_init_inputs"]())


def get_changed_lines(old_code, new_code):
    lines = difflib.ndiff(old_code.splitlines(keepends=True), new_code.splitlines(keepends=True))
    return [line for line in lines if line[0] in "+-"]


@pytest.mark.parametrize(
    ("preamble", "inputs"),
    [
        ("", "[torch.randn(64, 8, 32)]"),
        ("", "[torch.rand([64, 8, 32])]"),
        ("", "[torch.randn(size=(64, 8, 32), dtype=torch.float16)]"),
        ("", "[-torch.randn(64, 8, 32).transpose(0, 2)]"),
        ("", "[torch.randn(64, 8, 32) for _ in range(2)]"),
        ("", "[torch.normal(0, 1, (64, 8, 32))]"),
        ("", "[torch.empty(64, 8, 32).uniform_(-1, 1)]"),
        ("", "[torch.randn_like(torch.empty(64, 8, 32, dtype=torch.bfloat16))]"),
        ("", "[torch.randn(\n        64,  # batch\n        8, 32,\n    )]"),
        ("batch_size = 64\nshape = (8, 32)", "[torch.randn(batch_size, *shape)]"),
        ("shape = (64,) + (8, 32)", "[torch.randn(shape)]"),
        ("import torch as th", "[th.randn(64, 8, 32)]"),
        ("from torch import randn as sample", "[sample(64, 8, 32)]"),
        ("def draw(n):\n    return torch.randn(n, 8, 32)", "[draw(64)]"),
        ("scale = offset = 32", "[torch.randn(64, 8, scale, dtype=torch.float64, device='cpu'), offset]"),
    ],
)
def test_apply_edit_varies_channel_statistics_and_keeps_shape_and_dtype(preamble, inputs):
    code = make_program(inputs=inputs, preamble=preamble)
    old, *old_others = load_program(code)["get_inputs"]()
    new, *new_others = load_program(edit_code(code, CHANNEL_EDIT))["get_inputs"]()
    assert (new.shape, new.dtype, len(new_others)) == (old.shape, old.dtype, len(old_others))
    for statistic in (torch.mean, torch.std):
        assert statistic(old.float(), (0, 2)).std() < 0.05 < 0.15 < statistic(new.float(), (0, 2)).std()


def test_apply_edit_changes_only_edited_lines_with_crlf_tabs_and_byte_order_mark():
    code = (
        "\ufeffimport torch\r\nclass Model( torch.nn.Module ):\r\n\tdef __init__(this) :  # é\r\n"
        "\t\tsuper().__init__()\r\n\t\tthis.norm=torch.nn.LayerNorm(8)   \r\n\t\treturn\r\n\r\n\r\n\r\n"
        "def get_inputs():\r\n\treturn [ torch.randn(4,8) ]  # x\r\n#end"
    )
    edit = Edit(SCALE_EDIT.inputs, make_weight_edit("norm.weight").weights)
    assert get_changed_lines(code, edit_code(code, edit)) == [
        "+ \t\ttorch.nn.init.uniform_(this.norm.weight, 0.5, 1.5)\r\n",
        "- \treturn [ torch.randn(4,8) ]  # x\r\n",
        "+ \treturn [ torch.randn(4,8) * 4 ]  # x\r\n",
    ]


def test_apply_edit_assigns_scale_and_offset_to_variables_when_line_is_long():
    code = "import torch\ndef get_inputs():\n    # NCHW\n"
    code += "    x = torch.randn(batch_size, channels, height, width)\n"
    assert edit_code(code, CHANNEL_EDIT).splitlines()[2:] == [
        "    # NCHW",
        "    scale = 0.5 + 3.5 * torch.rand(channels, 1, 1)",
        "    offset = torch.randn(channels, 1, 1)",
        "    x = torch.randn(batch_size, channels, height, width) * scale + offset",
    ]


def test_apply_edit_keeps_structure_masks_and_unbatched_inputs():
    inputs = "[torch.randn(9, 9).triu(), torch.rand(9, 99) > 0.9, torch.randint(5, (9,)), torch.randn(3)]"
    code = make_program(inputs=inputs)
    old, new = (load_program(each)["get_inputs"]() for each in (code, edit_code(code, SCALE_EDIT)))
    assert torch.equal(new[0], 4 * old[0]) and all(map(torch.equal, new[1:], old[1:]))
    code = edit_code(code, Edit(InputEdit(scale=4, includes_unbatched=True)))
    assert torch.equal(load_program(code)["get_inputs"]()[3], 4 * old[3])


@pytest.mark.parametrize(
    ("domain", "expected_range"), [("real", (1, 5)), ("positive", (0, 4)), ("unit", (0, 1))]
)
def test_apply_edit_keeps_uniform_sample_in_domain(domain, expected_range):
    code = edit_code(
        make_program(inputs="[torch.rand(10**6)]"), Edit(InputEdit(scale=4, offset=1, uniform_domain=domain))
    )
    assert load_program(code)["get_inputs"]()[0].aminmax() == pytest.approx(expected_range, abs=0.1)


@pytest.mark.parametrize(
    ("inputs", "preamble"),
    [
        ("[torch.randint(9, (4,))]", ""),
        ("[draw()]", "def draw():\n    return torch.randn(4)"),  # The model uses `draw` too.
    ],
)
def test_apply_edit_raises_when_no_sample_belongs_to_get_inputs(inputs, preamble):
    with pytest.raises(NotEditableError, match="get_inputs calls no"):
        edit_code(make_program(init="self.w = draw()", inputs=inputs, preamble=preamble), SCALE_EDIT)


def test_apply_edit_changes_sign_of_uniform_sample_only_if_nothing_is_built_from_it():
    code = "import torch\ndef get_inputs():\n    a = torch.rand(9)\n    b = torch.rand(9)\n"
    code += "    return [a, b / b.sum(), torch.rand(9), torch.rand(9).log()]\n"
    inputs = load_program(edit_code(code, SCALE_EDIT))["get_inputs"]()
    assert [bool(each.min() < 0) for each in inputs[:3]] == [True, False, True] and inputs[3].isfinite().all()


def test_apply_edit_imports_torch_when_program_imports_only_names():
    code = "from torch import randn\n\ndef get_inputs():\n    return [randn(64, 8)]\n"
    assert load_program(edit_code(code, CHANNEL_EDIT))["get_inputs"]()[0].std() > 1.5


KERNELBOOK_CODE = """import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, size): super().__init__(); self.norm = nn.LayerNorm(size)

def get_inputs():
    return [torch.rand([4, 4])]

def get_init_inputs():
    return [ARGUMENTS]
"""
PASSED_MODULE_CODE = (
    make_program(init="self.norm = norm")
    .replace("__init__(self)", "__init__(self, norm)")
    .replace("return []", "return [nn.LayerNorm(8)]")
)


@pytest.mark.parametrize(
    ("code", "name"),
    [
        (make_program(init="self.net = nn.Sequential(nn.ReLU(), nn.LayerNorm(8))"), "net.1.weight"),
        (make_program(init="self.net = nn.ModuleList([nn.Sequential(nn.LayerNorm(8))])"), "net.0.0.weight"),
        (make_program(init="self.net = nn.ModuleDict({'1': nn.LayerNorm(8)})"), "net.1.weight"),
        (make_program(init="self.add_module('in', nn.LayerNorm(8))"), "in.weight"),
        (make_program(init="self.gains = nn.ParameterList([torch.ones(8)])"), "gains.0"),
        (PASSED_MODULE_CODE, "norm.weight"),
        (convert_to_standard_form(KERNELBOOK_CODE.replace("ARGUMENTS", "[8], {}"), "Block"), "norm.weight"),
        (
            convert_to_standard_form(KERNELBOOK_CODE.replace("ARGUMENTS", "[], {'size': 8}"), "Block"),
            "norm.weight",
        ),
        (KERNELBOOK_CODE.replace("ARGUMENTS", "8") + "Model = Block", "norm.weight"),
        (KERNELBOOK_CODE.replace("ARGUMENTS", "8") + "class Model(nn.LayerNorm): pass", "weight"),
    ],
    ids=[
        "sequential",
        "list",
        "dict",
        "keyword",
        "parameters",
        "passed",
        "base",
        "kwargs",
        "alias",
        "library",
    ],
)
def test_apply_edit_initializes_named_weight_from_seed(code, name):
    code = edit_code(code, make_weight_edit(name))
    first, second = (build_model(code).state_dict()[name] for _ in range(2))
    assert torch.equal(first, second) and first.std() > 0.1 and 0.5 <= first.min() < first.max() <= 1.5


def test_apply_edit_creates_lazy_weights_in_constructor():
    code = make_program("return self.norm(x)", init="self.norm = nn.LazyBatchNorm1d()")
    model = build_model(
        edit_code(code, make_weight_edit("norm.weight", operator="batch_norm", input_shape=(9, 8)))
    )
    initial_weight = model.norm.weight.clone()
    model(torch.randn(9, 8))
    assert initial_weight.std() > 0.1 and torch.equal(model.norm.weight, initial_weight)


def test_apply_edit_loops_keep_constants_and_zeros():
    init = (
        "self.norm = nn.BatchNorm1d(8)\nself.register_buffer('mask', torch.ones(8))\n"
        "self.frozen = nn.Parameter(torch.ones(8), requires_grad=False)\n"
        "self.matrix = nn.Parameter(torch.eye(8))"
    )
    edit = Edit(weights=WeightEdit(perturbs_vectors=True, perturbs_statistics=True, matrix_scale=4))
    old, new = (
        build_model(x).state_dict()
        for x in (make_program(init=init), edit_code(make_program(init=init), edit))
    )
    changed_names = {name for name in old if not torch.equal(old[name], new[name])}
    assert changed_names == {"matrix", "norm.weight", "norm.bias", "norm.running_mean", "norm.running_var"}
    assert torch.equal(new["matrix"], 4 * torch.eye(8)) and new["norm.running_var"].min() >= 0.5


@pytest.mark.parametrize(
    "code",
    [
        make_program(
            inputs="[y, w]", preamble="x = torch.randn(8)\ny = x + 1\nw = torch.rand(8)\nsize = len(w)"
        ),
        make_program().replace("def get_inputs():", "def get_inputs():\n    torch.manual_seed(3)"),
    ],
    ids=["module-level", "seeded"],
)
def test_apply_edit_takes_new_samples_when_inputs_are_fixed(code):
    old, new = (load_program(x)["get_inputs"] for x in (code, edit_code(code, Edit(resamples_inputs=True))))
    assert torch.equal(old()[0], old()[0]) and not torch.equal(new()[0], new()[0])
