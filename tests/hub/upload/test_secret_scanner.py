import json
import random
import string

import pytest

from kernel_curriculum.hub.upload import secret_scanner
from kernel_curriculum.hub.upload.secret_scanner import (
    SECRET_PATTERNS,
    compute_fingerprint,
    find_secret_problems,
)
from kernel_curriculum.utils.files import hash_bytes
from tests.hub.releases import make_tasks
from tests.support import write_jsonl


def make_random_string(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


HF_TOKEN = "hf_" + make_random_string(34)
# Generated at run time, so that secret scanners do not flag this file.
EXAMPLE_SECRETS = {
    "a Hugging Face token": HF_TOKEN,
    "a GitHub token": "ghp_" + make_random_string(36),
    "a GitLab token": "glpat-" + make_random_string(20),
    "an Anthropic key": "sk-ant-api03-" + make_random_string(95),
    "an OpenRouter key": "sk-or-v1-" + hash_bytes(b""),
    "an OpenAI-style key": "sk-proj-" + make_random_string(100),
    "a Google key": "AIza" + make_random_string(35),
    "an AWS access key": "AKIA" + make_random_string(16, string.ascii_uppercase),
    "an AWS secret key": 'aws_secret_access_key =\t"' + make_random_string(19) + "/" + make_random_string(20),
    "a Weights & Biases key": 'WANDB_API_KEY"] = "' + hash_bytes(b"")[:40],
    "an NVIDIA key": "nvapi-" + make_random_string(64),
    "a Groq key": "gsk_" + make_random_string(52),
    "an xAI key": "xai-" + make_random_string(80),
    "a Replicate token": "r8_" + make_random_string(37),
    "a Slack token": "xoxb-" + "1234567890-" * 2 + make_random_string(24),
    "a Slack webhook": "hooks.slack.com/services/" + "T0000000/B0000000/" + make_random_string(24),
    "a Stripe key": "sk_live_" + make_random_string(24),
    "a PyPI token": "pypi-AgE" + make_random_string(80),
    "an npm token": "npm_" + make_random_string(36),
    "a Docker token": "dckr_pat_" + make_random_string(27),
    "a private key": "-----BEGIN OPENSSH " + "PRIVATE KEY-----\n" + make_random_string(70),
}


def scan_text(directory, text, file_name="tasks.jsonl", allowed_fingerprints=()):
    (directory / file_name).parent.mkdir(exist_ok=True)
    (directory / file_name).write_text(text)
    return find_secret_problems(directory, [file_name], allowed_fingerprints)


@pytest.mark.parametrize("kind", SECRET_PATTERNS)
def test_scanner_finds_each_format_in_any_json_encoding(tmp_path, kind):
    code, rng = f"x = 1\n{EXAMPLE_SECRETS[kind]}\n", random.Random(0)
    default_encoding = json.dumps(code)
    encodings = [default_encoding, default_encoding.replace("/", "\\/")]
    for index in rng.sample(range(len(code)), 12):
        encodings.append(
            json.dumps(code[:index])[:-1] + f"\\u{ord(code[index]):04X}" + json.dumps(code[index + 1 :])[1:]
        )
    for encoding in encodings:
        [problem] = scan_text(tmp_path, f'\ufeff{{"code": "pass"}}\r\n\r\n{{"code": {encoding}}}')
        assert (problem.line, problem.message) == (3, f"'code' contains what looks like {kind}")


@pytest.mark.parametrize(
    "row",
    [
        {"meta": {"runs": [{"env": HF_TOKEN}]}},
        {HF_TOKEN: 1},
        {"ops": json.dumps(["a\n" + HF_TOKEN])},
        {"code": f"url = 'https://x?token%3D{HF_TOKEN}'"},
        {"code": f"xhf_{'a' * 30}_{HF_TOKEN}"},
    ],
    ids=["nested", "key", "json in a string", "url", "after a partial match"],
)
def test_scanner_reports_only_fingerprint_for_token_in_any_position(tmp_path, row):
    [problem] = scan_text(tmp_path, json.dumps(row))
    assert compute_fingerprint(HF_TOKEN) in problem.remedy
    assert HF_TOKEN[3:] not in repr(problem)


def test_scanner_checks_text_and_decoded_values_of_metadata_files(tmp_path):
    card_path = "dataset_card/card.yaml"
    assert scan_text(tmp_path, f"license: mit\n# {HF_TOKEN}\n", card_path)[0].line == 2
    assert (
        "description"
        in scan_text(tmp_path, f'description: "{HF_TOKEN[:9]}\\\n  {HF_TOKEN[9:]}"\n', card_path)[0].message
    )
    assert "note" in scan_text(tmp_path, f'{{"note": "\\u0068{HF_TOKEN[1:]}"}}', "manifest.json")[0].message


def test_scanner_ignores_hashes_and_long_identifiers(tmp_path):
    identifiers = [
        "hf_hub_download",
        "mask-" + make_random_string(40),
        "task-" + hash_bytes(b""),
        hash_bytes(b"x"),
        make_random_string(5000),
    ]
    assert scan_text(tmp_path, json.dumps({"code": " ".join(identifiers)})) == []


def test_scanner_runs_in_linear_time_on_partial_matches(tmp_path):
    assert scan_text(tmp_path, json.dumps({"code": "xsk-ant-" * 200_000})) == []


def test_allowed_fingerprint_suppresses_only_matching_token(tmp_path):
    other_token = "hf_" + make_random_string(35)
    [problem] = scan_text(
        tmp_path,
        json.dumps({"code": f"{HF_TOKEN} {other_token}"}),
        allowed_fingerprints=[compute_fingerprint(HF_TOKEN)],
    )
    assert compute_fingerprint(other_token) in problem.remedy


def test_scanner_counts_lines_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(secret_scanner, "_CHUNK_BYTES", 1000)
    write_jsonl(tmp_path / "tasks.jsonl", [*make_tasks(*range(56)), {"code": HF_TOKEN}, {"code": HF_TOKEN}])
    assert [problem.line for problem in find_secret_problems(tmp_path, ["tasks.jsonl"])] == [57]


def test_scanner_finds_nothing_in_ops6k(tmp_path, test_data):
    import pyarrow.parquet as pq

    write_jsonl(tmp_path / "ops.jsonl", pq.read_table(test_data / "ops6k.parquet").to_pylist())
    assert find_secret_problems(tmp_path, ["ops.jsonl"]) == []
