import pytest

from kernel_curriculum import verify
from tests.support import get_finding_codes, index_by_task_id, make_program, write_tasks

# Case name: the program, its expected status, and the phase in which it fails.
FAILURE_CASES = {
    "syntax": ("import torch\ndef (:\n", "invalid", "parse"),
    "null byte": ("x = 1\0", "invalid", "parse"),
    "nested too deeply": ("x = " + "(" * 500 + ")" * 500, "invalid", "parse"),
    "no model": (make_program().replace("class Model", "class Net"), "invalid", "import"),
    "no inputs": (make_program().replace("get_inputs", "inputs"), "invalid", "import"),
    "at import": (make_program(preamble="1 / 0"), "error", "import"),
    "in init": (make_program(init="nn.Linear()"), "error", "init"),
    "in inputs": (make_program(inputs="[undefined]"), "error", "get_inputs"),
    "in forward": (make_program("return x @ x[:3]"), "error", "forward"),
    "in train": (
        make_program(
            "return self.norm(x)", init="self.norm = nn.BatchNorm1d(4)", inputs="[torch.randn(1, 4)]"
        ),
        "error",
        "forward",
    ),
    "sys.exit": (make_program("sys.exit(0)", preamble="import sys"), "error", "forward"),
    "path in message": (make_program("raise ValueError('see /home/someone/data/x.pt')"), "error", "forward"),
    "os._exit": (make_program("os._exit(0)", preamble="import os"), "crash", "forward"),
    "segfault": (make_program("ctypes.string_at(0)", preamble="import ctypes"), "crash", "forward"),
    "corrupts channel": (
        make_program(
            "for fd in range(3, 64):\n  with suppress(OSError): os.write(fd, b'\\xff' * 9)\nos._exit(0)",
            preamble="import os\nfrom contextlib import suppress",
        ),
        "crash",
        "forward",
    ),
    "too large": (
        make_program(inputs="[torch.randn(2**20, int(torch.ones(1)) * 2**20)]"),
        "oom",
        "get_inputs",
    ),
    "downloads weights": (
        make_program(init="torch.hub.load_state_dict_from_url('http://127.0.0.1:9/weights.pt')"),
        "skipped",
        "init",
    ),
    "invalid pretrained table": (
        make_program(init="nn.Embedding.from_pretrained(torch.ones(3))"),
        "error",
        "init",
    ),
    "missing package": (make_program(preamble="import not_installed_anywhere"), "skipped", "import"),
}

GLOBAL_STATE_DEPENDENT_FORWARD = "return nn.utils.rnn.pad_sequence([torch.tanh(x) * 3])"
GLOBAL_STATE_MODIFICATIONS = {
    "dtype": "torch.set_default_dtype(torch.float64)",
    "patch": "torch.tanh = torch.zeros_like",
    "patch through an alias": "alias = [torch][0]\nalias.tanh = torch.zeros_like",
    "method through an alias": "tensor_type = type(torch.ones(1))\n"
    "tensor_type.__mul__ = lambda self, other: self.mul(0)",
    "deep alias": "alias = torch.nn.utils.rnn\nalias.pad_sequence = lambda rows: rows[0] * 0",
    "hook": "nn.modules.module.register_module_forward_hook(lambda module, args, output: output * 0)",
    "setting by name": "getattr(torch, 'set_default' + '_dtype')(torch.float64)",
    "operator": "library = torch.library.Library('aten', 'IMPL')\ntorch.test_library = library\n"
    "for key in ('CPU', 'CUDA'): library.impl('tanh', torch.zeros_like, key)",
    "prints": "print('x' * 10**7)",
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory, device):
    programs = {name: code for name, (code, *_) in FAILURE_CASES.items()} | {"valid": make_program()}
    result = verify(write_tasks(tmp_path_factory.mktemp("failing") / "tasks.jsonl", programs), device=device)
    assert not result.ok
    return index_by_task_id(result)


@pytest.mark.parametrize("name", FAILURE_CASES)
def test_failure_affects_only_failing_task(tasks, name):
    assert (tasks[name].status, tasks[name].failure.phase) == FAILURE_CASES[name][1:]
    assert tasks["valid"].status == "ok"


def test_failure_reports_location_without_directories(tasks):
    assert tasks["syntax"].failure.line == 2
    assert "x @ x" in FAILURE_CASES["in forward"][0].splitlines()[tasks["in forward"].failure.line - 1]
    assert tasks["in train"].failure.mode == "train"
    assert tasks["path in message"].failure.message == "ValueError: see …/x.pt"
    assert "signal 11" in tasks["segfault"].failure.message


def test_timed_out_task_is_rerun_only_with_longer_timeout(tmp_path, device):
    programs = {"slow": make_program(preamble="import time\ntime.sleep(3)"), "valid": make_program()}
    options = {"device": device, "output": tmp_path / "records.jsonl"}
    source = write_tasks(tmp_path / "tasks.jsonl", programs)
    timed_out_task = index_by_task_id(verify(source, timeout=2, **options))["slow"]
    assert (timed_out_task.status, timed_out_task.failure.phase) == ("timeout", "import")
    assert verify(source, timeout=2, **options).summary.reused == 2
    assert verify(source, timeout=60, **options).summary.statuses == {"ok": 2}


def test_global_state_modification_does_not_affect_next_task(tmp_path, device):
    programs = {}
    for name, preamble in GLOBAL_STATE_MODIFICATIONS.items():
        programs |= {
            name: make_program(preamble=preamble),
            f"after {name}": make_program(GLOBAL_STATE_DEPENDENT_FORWARD, preamble=f"# {name}"),
        }
    tasks = index_by_task_id(
        verify(write_tasks(tmp_path / "tasks.jsonl", programs), device=device, workers=1)
    )
    assert (
        len(
            {
                (str(tasks[f"after {name}"].audit), str(tasks[f"after {name}"].profile))
                for name in GLOBAL_STATE_MODIFICATIONS
            }
        )
        == 1
    )
    assert tasks["after patch"].safe_range
    # Each modification took effect in the task that made it.
    assert tasks["dtype"].profile.outputs[0].dtype == "float64"
    for name in ("patch", "patch through an alias", "method through an alias", "hook", "operator"):
        assert "zeros-pass" in get_finding_codes(tasks[name].findings), name


def test_gpu_input_generation_preserves_task_statuses(tmp_path, gpu):
    programs = {
        "unregistered tensor attribute": make_program(
            "return x * self.scale", init="self.scale = torch.randn(64)"
        ),
        "tensor in an object": make_program(
            "return x * rest[0].w",
            inputs="[torch.randn(8), Box(w=torch.randn(8))]",
            preamble="from types import SimpleNamespace as Box",
        ),
        "requires host inputs": make_program(inputs="[torch.from_numpy(torch.randn(64, 64).numpy())]"),
        "view of a slice": make_program("return x.view(-1) * 3", inputs="[torch.randn(64, 64)[:, ::3]]"),
        "corrupts CUDA context": make_program("return x[torch.tensor([10**6], device=x.device)]"),
        **{f"subsequent task {index}": make_program(preamble=f"# {index}") for index in range(3)},
    }
    result = verify(write_tasks(tmp_path / "tasks.jsonl", programs), device="cuda", workers=1)
    assert [task.task_id for task in result.tasks if task.status != "ok"] == [
        "unregistered tensor attribute",
        "tensor in an object",
        "corrupts CUDA context",
    ]
