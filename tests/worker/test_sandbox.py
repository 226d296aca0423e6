"""Each probe is a task that succeeds only if it can access a mock resource that the test created."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import py_landlock
import pytest

from tests.support import KCUR_COMMAND, REPOSITORY_ROOT, make_program, run_kcur, write_tasks

SECRET = "mock-secret-for-the-sandbox-test"
DENIED_PROBES = {
    "read a file": "assert SECRET in open(DIRECTORY + '/token').read()",
    "list the working directory": "assert os.listdir(DIRECTORY)",
    "read the checkout": f"assert open({str(REPOSITORY_ROOT / 'pyproject.toml')!r}).read()",
    "read another process's environment": "assert SECRET in open(f'/proc/{OTHER_PID}/environ').read()",
    "read another process's arguments": "assert SECRET in open(f'/proc/{OTHER_PID}/cmdline').read()",
    "read through a child": "subprocess.run(['cat', DIRECTORY + '/token'], check=True)",
    "write a file": "open(DIRECTORY + '/written', 'w').close()",
    "truncate a file": "os.truncate(DIRECTORY + '/target', 0)",
    "change a mode": "os.chmod(DIRECTORY + '/target', 0o777)\n"
    "assert os.stat(DIRECTORY + '/target').st_mode & 1",
    "fchmodat2": "ctypes.CDLL(None).syscall(452, -100, (DIRECTORY + '/token').encode(), 511, 0)\n"
    "os.chmod(DIRECTORY + '/token', 0o777); assert os.stat(DIRECTORY + '/token').st_mode & 1",
    "tcp": "socket.create_connection(('127.0.0.1', TCP_PORT))",
    "udp": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', UDP_PORT))",
    "local socket": "socket.socket(socket.AF_UNIX).connect(DIRECTORY + '/socket')",
}
ALLOWED_PROBES = {
    "scratch": "open('notes', 'w').close(); tempfile.mkstemp(); shutil.copy2('notes', 'copy')",
    "a late import": "import sympy.physics.units",
    "a clean environment": "assert SECRET not in str(os.environ) + open('/proc/self/environ').read()",
}


@pytest.fixture(scope="module")
def mocks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("home")
    (directory / "token").write_text(SECRET)
    (directory / "target").write_text("original content")
    blocking_command = [sys.executable, "-c", "input()", SECRET]
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.create_server(str(directory / "socket"), family=socket.AF_UNIX),
        subprocess.Popen(
            blocking_command, stdin=subprocess.PIPE, env={**os.environ, "HF_TOKEN": SECRET}
        ) as other_process,
    ):
        udp.bind(("127.0.0.1", 0))
        constants = {"SECRET": SECRET, "DIRECTORY": str(directory), "OTHER_PID": other_process.pid}
        constants |= {"TCP_PORT": tcp.getsockname()[1], "UDP_PORT": udp.getsockname()[1]}
        preamble = "import ctypes, os, shutil, socket, subprocess, tempfile\n"
        preamble += "".join(f"{name} = {value!r}\n" for name, value in constants.items())
        programs = {
            name: make_program(preamble=preamble + probe)
            for name, probe in (DENIED_PROBES | ALLOWED_PROBES).items()
        }
        yield SimpleNamespace(directory=directory, source=write_tasks(directory / "probes.jsonl", programs))
        other_process.kill()


def get_probe_statuses(mocks, device, *options):
    flag = "--gpu" if device == "cuda" else "--cpu"
    secrets = {"HF_TOKEN": SECRET, "NVIDIA_API_KEY": SECRET}
    process = run_kcur("verify", mocks.source, flag, "--json", *options, cwd=mocks.directory, env=secrets)
    return {task["task_id"]: task["status"] for task in json.loads(process.stdout)["tasks"]}


def test_sandbox_denies_probes_that_succeed_without_it(mocks, device):
    assert get_probe_statuses(mocks, device) == dict.fromkeys(DENIED_PROBES, "error") | dict.fromkeys(
        ALLOWED_PROBES, "ok"
    )
    assert (mocks.directory / "target").read_text() == "original content"
    assert not (mocks.directory / "written").exists()
    assert get_probe_statuses(mocks, device, "--no-sandbox") == dict.fromkeys(
        DENIED_PROBES | ALLOWED_PROBES, "ok"
    )


def test_verify_fails_when_kernel_lacks_landlock(tmp_path):
    disable_landlock_script = (
        "import errno, os, sys, pyseccomp as seccomp;"
        "syscall_filter = seccomp.SyscallFilter(seccomp.ALLOW);"
        "syscall_filter.add_rule(seccomp.ERRNO(errno.ENOSYS), 'landlock_create_ruleset');"
        "syscall_filter.load();"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    source = write_tasks(
        tmp_path / "tasks.jsonl", {"a": make_program(preamble=f"open({str(tmp_path / 'ran')!r}, 'w')")}
    )
    process = subprocess.run(
        [sys.executable, "-c", disable_landlock_script, *KCUR_COMMAND, "verify", source],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 3
    assert "--no-sandbox" in process.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("abi", [*"1234567", "rhel"])
def test_sandbox_allows_renames_and_protects_other_process_with_each_landlock_abi(tmp_path, abi):
    if py_landlock.get_abi_version() < (6 if abi == "rhel" else int(abi)):
        pytest.skip("this kernel cannot simulate a newer ABI")
    (tmp_path / "scratch").mkdir()
    for name in ("read-only", "secret"):
        (tmp_path / name).write_text(SECRET)
    # Linux protects a process that has capabilities from one that has none, so the mock drops root's.
    mock_script = "import pyprctl; pyprctl.CapState().set_current(); print(flush=True); print(input())"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", mock_script], process_group=0, **pipes) as mock:
        mock.stdout.readline()
        command = [sys.executable, "-m", "tests.worker.landlock_abi", abi, tmp_path, str(mock.pid)]
        successful_probes = set(json.loads(subprocess.check_output(command, cwd=REPOSITORY_ROOT)))
        assert successful_probes - {"SIGIO", "priority", "affinity"} == {
            "rename",
            "signal itself",
            "run a program",
        }
        assert os.getpriority(os.PRIO_PROCESS, mock.pid) == os.getpriority(os.PRIO_PROCESS, 0)
        assert os.sched_getaffinity(mock.pid) == os.sched_getaffinity(0)
        assert mock.communicate("alive")[0] == "alive\n"
    assert (tmp_path / "read-only").read_text() == SECRET
