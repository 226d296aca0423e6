"""A curriculum with one task in each state that the report displays."""

import json

from kernel_curriculum import add
from kernel_curriculum.findings.perturbations import PERTURBATIONS
from kernel_curriculum.findings.record_store import encode_records
from kernel_curriculum.findings.records import Ambiguity, Environment, Failure, Timing
from kernel_curriculum.tasks.task import hash_code
from tests.curricula import edit_manifest
from tests.support import make_mutant, make_program, make_record, write_jsonl

MARKUP = "</script><!--<script><img src=x onerror=\"document.title='ran'\">{{ 7 * 7 }}\u2028&amp; $(id) #a=1"
REPAIR_DIFF = (
    "--- a\n+++ b\n@@ -15,2 +15,2 @@\n def get_inputs():\n-    return [x]\n+    return [x * 4]  # <b>\n"
)
_OPS_BY_TASK_ID = {
    "sound": ["torch.tanh"],
    "tiny": ["torch.tanh", "torch.mul"],
    "noisy": ["torch.mul"],
    "mutant": ["torch.tanh"],
    "ambiguous": ["torch.tanh"],
    "repaired": ["torch.tanh"],
    "outdated": ["torch.tanh"],
    "stale": ["torch.tanh"],
    "missing": ["torch.tanh"],
    "timeout": ["torch.tanh"],
    "error": ["torch.tanh"],
}
CODES = {
    task_id: make_program(f"return torch.tanh(x) * {index}") for index, task_id in enumerate(_OPS_BY_TASK_ID)
}
CODES[MARKUP] = f"# {MARKUP}\nx = '''{MARKUP}"
ROWS = [
    {"_task_id": task_id, "ops": json.dumps(_OPS_BY_TASK_ID.get(task_id, [MARKUP])), "code": code}
    for task_id, code in CODES.items()
]


def make_gpu_record(task_id, gpu="H100", eager_us=None, **fields):
    environment = Environment(device="cuda", gpu=gpu, torch="2", python="3", kcur="0.2.0")
    timing = eager_us and Timing(eager_us, 1, 9)
    return make_record(task_id, CODES[task_id], environment=environment, eager=timing, **fields)


RECORDS = [
    make_gpu_record("sound", eager_us=2500, variants={"mutant_count": 200, "tested_mutant_count": 64}),
    make_gpu_record(
        "tiny",
        eager_us=40,
        margins={"zeros": 1e-3},
        variants={"trivial_output_exposed_by": PERTURBATIONS[1]},
        profile={"flops": 0},
    ),
    make_gpu_record("noisy", "A10", eager_us=7, margins={"noise": 1e-3, "input": 0.01004}),
    make_gpu_record("mutant", variants={"mutants": [make_mutant(), make_mutant(mutation="zeros")]}),
    make_gpu_record("ambiguous", variants={"ambiguity": Ambiguity("eigh", 12, 1.0)}),
    make_gpu_record("repaired"),
    make_gpu_record("outdated", variants=None),
    make_record("stale", "the code before an edit"),
    make_gpu_record("timeout", status="timeout", timeout_s=60, failure=Failure("forward", "over 60 s")),
    make_gpu_record("error", status="error", failure=Failure("forward", "NameError: y", 12)),
    make_record(MARKUP, CODES[MARKUP], status="invalid", failure=Failure("parse", MARKUP, 2)),
]


def create_sample_curriculum(parent):
    """Create a curriculum with the configs `all` and `pair`, and return its directory."""
    directory = parent / "curriculum"
    add([write_jsonl(parent / "all.jsonl", ROWS), write_jsonl(parent / "pair.jsonl", ROWS[1::-1])], directory)
    (directory / "dataset_card/card.yaml").write_text(json.dumps({"pretty_name": MARKUP}))
    (directory / "verification.jsonl").write_bytes(encode_records(RECORDS))
    patches = [_make_repair_patch("repaired", CODES["repaired"]), _make_repair_patch("sound", "other code")]
    edit_manifest(directory, lambda manifest: manifest["configs"]["all"].update(patches=patches))
    return directory


def _make_repair_patch(task_id, new_code):
    return {
        "task_id": task_id,
        "action": "replace",
        "reason": "A mutant passed.",
        "old_code_sha256": "0" * 64,
        "new_code_sha256": hash_code(new_code),
        "old_jsonl_sha256": "0" * 64,
        "kcur": "0.3.0",
        "repair": {"kind": "inputs", "defects": ["mutant-passes"], "diff": REPAIR_DIFF},
    }
