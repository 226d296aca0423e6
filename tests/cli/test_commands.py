"""Properties of every command: help text, defaults, JSON output, start-up imports and shell completion."""

import inspect
import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig

import pytest
from click.testing import CliRunner

import kernel_curriculum
from kernel_curriculum.cli import COMMANDS, main
from scripts.cli_reference import REFERENCE_PATH, render_reference
from tests.support import REPOSITORY_ROOT

parametrize_commands = pytest.mark.parametrize("name", COMMANDS)


def test_cli_reference_is_up_to_date():
    assert REFERENCE_PATH.read_text(encoding="utf-8") == render_reference(), (
        "Run: python scripts/cli_reference.py"
    )


@parametrize_commands
def test_help_examples_parse(name):
    help_text = CliRunner().invoke(main, [name, "--help"]).stdout.replace("\\\n", "")
    examples = re.findall(rf"^ +kcur {name}\b([^>\n]*)", help_text.partition("Example")[2], re.MULTILINE)
    assert examples
    for arguments in examples:
        main.get_command(None, name).make_context(name, shlex.split(arguments))


@parametrize_commands
def test_option_defaults_match_library_defaults(name):
    parameters = inspect.signature(getattr(kernel_curriculum, name)).parameters
    for option in main.get_command(None, name).params:
        default = option.to_info_dict()["default"]
        if default is not None and option.name in parameters:
            assert default == parameters[option.name].default, option.name


@parametrize_commands
def test_json_flag_prints_usage_error_as_json(name):
    assert "--json" in [flag for parameter in main.get_command(None, name).params for flag in parameter.opts]
    result = CliRunner().invoke(main, [name, "--json", "--nonsense"])
    assert result.exit_code == 2
    assert "--nonsense" in json.loads(result.stdout)["error"]


def test_help_imports_no_third_party_package_except_click():
    script = """
import sys
before = set(sys.modules)
from kernel_curriculum.cli import main
try:
    main(["--help"])
finally:
    print(*{name.partition(".")[0] for name in sys.modules.keys() - before}, file=sys.stderr)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert set(process.stderr.split()) - sys.stdlib_module_names == {"click", "kernel_curriculum"}


@pytest.mark.parametrize(
    ("partial_command", "expected_completions"),
    [("v", ["validate", "verify"]), ("verify --tol", ["--tolerance"]), ("verify --mode e", ["eval"])],
)
def test_bash_completion_works_with_documented_setup(partial_command, expected_completions):
    install_page = (REPOSITORY_ROOT / "docs/install.md").read_text(encoding="utf-8")
    (setup_command,) = re.findall(r"`(eval .*bash_source.*)`", install_page)
    word_index = len(partial_command.split())
    complete_command = f"COMP_WORDS=(kcur {partial_command}); COMP_CWORD={word_index}; _kcur_completion kcur"
    process = subprocess.run(
        ["bash", "-c", f'{setup_command}; {complete_command}; echo "${{COMPREPLY[@]}}"'],
        env={**os.environ, "PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert process.stdout.split() == expected_completions, process.stderr
