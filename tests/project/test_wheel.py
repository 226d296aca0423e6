"""The built wheel, run with only its declared dependencies: no extras, and no access to the checkout."""

import json
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from kernel_curriculum.cli import COMMANDS
from tests.curricula import copy_starter_curriculum, make_task_rows, write_input_file
from tests.fake_hub import hub  # noqa: F401
from tests.serving.servers import encode_grade, make_correct_grade, run_scripted_server
from tests.support import REPOSITORY_ROOT, make_program

REPO_ID = "ada/kernel-tasks"
ENTRY_POINT_SCRIPT = "from importlib.metadata import entry_points as e; e(name='kcur')['kcur'].load()()"


def iter_dependencies(distribution, extras=()):
    """Yield the installed distributions that `distribution` depends on, directly or transitively."""
    for requirement in map(Requirement, distribution.requires or ()):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            dependency = metadata.distribution(requirement.name)
            yield dependency
            yield from iter_dependencies(dependency, requirement.extras)


def list_package_files(parent_directory):
    paths = (path for path in (parent_directory / "kernel_curriculum").rglob("*") if path.is_file())
    return {path.relative_to(parent_directory) for path in paths if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    """A directory with the unpacked wheel and symlinks to its dependencies, so that nothing is downloaded."""
    directory = tmp_path_factory.mktemp("site")
    (wheel,) = WheelBuilder(str(REPOSITORY_ROOT)).build(
        directory=str(directory.parent), versions=["standard"]
    )
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory)
    (distribution,) = metadata.distributions(path=[str(directory)])
    dependencies = {dependency.name: dependency for dependency in iter_dependencies(distribution)}
    for dependency in dependencies.values():
        for top_level_name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
            if not (directory / top_level_name).exists():
                (directory / top_level_name).symlink_to(dependency.locate_file(top_level_name))
    return directory


@pytest.fixture
def run_python(site_packages, tmp_path):
    """A function that runs a script in a copy of the starter curriculum, with only `site_packages`."""
    curriculum_directory = copy_starter_curriculum(tmp_path)

    def run_script(script, *args):
        script = f"import sys; sys.path.append({str(site_packages)!r}); {script}"
        command = [sys.executable, "-I", "-S", "-c", script, *map(str, args)]
        process = subprocess.run(command, cwd=curriculum_directory, capture_output=True, text=True)
        assert "Traceback" not in process.stderr, process.stderr
        return process

    return run_script


def test_wheel_contains_every_package_file(site_packages):
    assert list_package_files(site_packages) == list_package_files(REPOSITORY_ROOT)


@pytest.mark.usefixtures("hub")
def test_commands_succeed_or_name_missing_extra_without_torch(run_python, tmp_path):
    executed_commands = set()

    def run_command(name, *args, expected_exit_code=0):
        executed_commands.add(name)
        process = run_python(ENTRY_POINT_SCRIPT, name, *args, "--json")
        assert process.returncode == expected_exit_code, process.stderr
        return json.loads(process.stdout)

    (tmp_path / "task.py").write_text(make_program())
    (tmp_path / "candidate.py").write_text(make_program().replace("class Model", "class ModelNew"))
    assert run_command("env")["packages"]["torch"] is None
    assert "[verify]" in run_command("verify", expected_exit_code=3)["error"]
    assert "[verify]" in run_command("repair", "--cpu", expected_exit_code=3)["error"]
    grade_result = run_command("grade", "../task.py", "../candidate.py", "--cpu", expected_exit_code=3)
    assert "[verify]" in grade_result["error"]
    assert "[verify,serve]" in run_command("serve", "--cpu", "--port", 0, expected_exit_code=3)["error"]

    assert run_command("validate")["ok"]
    run_command("add", write_input_file(tmp_path, "more", make_task_rows()), "--dir", "../other")
    run_command("patch", "--task", "t1", "--drop", "--reason", "Too easy.", "--dir", "../other")
    run_command("diff", "../incoming/more.jsonl", "../other", expected_exit_code=1)
    run_command(
        "select", ".", "--name", "small", "--count", 3, "--where", "n_ops == 2", "--exclude", "../task.py"
    )
    run_command("report", "-o", "../report.html")
    assert "starter_l3" in (tmp_path / "report.html").read_text(encoding="utf-8")
    run_command("build")
    commit = run_command("publish", "--repo-id", REPO_ID)["commit"]
    run_command("download", "--repo-id", REPO_ID, "--revision", commit, "--output", "../downloaded")
    script = f"import kernel_curriculum as k; print(len(k.load({REPO_ID!r}, 'small', revision={commit!r})))"
    assert run_python(script).stdout == "3\n"
    assert executed_commands == set(COMMANDS)


def test_reward_scores_on_server_without_extras(run_python):
    with run_scripted_server() as server:
        script = "import kernel_curriculum.grading.trl; from kernel_curriculum.grading.verl import *; "
        script += "print(compute_score(None, sys.argv[1], '', url=sys.argv[2])['score'])"
        assert run_python(script, encode_grade(make_correct_grade()), server.url).stdout == "0.75\n"
