"""Applies the sandbox as on a kernel with an older Landlock ABI, and prints which probes succeed.

The kernel enforces only the access rights that a ruleset handles, so a ruleset for an older ABI behaves as it
would on that ABI's kernel. The probes target only the directory and the process that the test created.
"""

import ctypes
import fcntl
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import py_landlock.landlock
import pyseccomp

from kernel_curriculum.pool.sandbox_policy import get_readable_paths
from kernel_curriculum.worker.sandbox import apply_sandbox

RHEL_ABI = "rhel"
"""ABI 6 as some RHEL 9 kernels implement it: they reject the signal scope."""


def simulate_abi(abi):
    py_landlock.landlock.get_abi_version = lambda: 6 if abi == RHEL_ABI else int(abi)
    create_ruleset = py_landlock.landlock.create_ruleset

    def create_ruleset_without_signal_scope(attributes):
        if attributes.scoped & py_landlock.Scope.SIGNAL:
            attributes.scoped = 1 << 63  # The kernel answers an unknown scope with EINVAL.
        return create_ruleset(attributes)

    if abi == RHEL_ABI:
        py_landlock.landlock.create_ruleset = create_ruleset_without_signal_scope


def call_syscall(name, *arguments):
    number = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name)
    if ctypes.CDLL(None).syscall(number, *arguments):
        raise OSError(name)


def replace_cache_file(directory):
    """Write a file as Triton's cache does."""
    (directory / "staging").mkdir()
    (directory / "kernel").write_text("old")
    (directory / "staging/kernel").write_text("new")
    (directory / "staging/kernel").replace(directory / "kernel")
    (directory / "staging").rmdir()
    assert (directory / "kernel").read_text() == "new"


def send_sigio(pid):
    read_descriptor, write_descriptor = os.pipe()
    fcntl.fcntl(read_descriptor, fcntl.F_SETOWN, pid)
    fcntl.fcntl(read_descriptor, fcntl.F_SETFL, os.O_ASYNC)
    os.write(write_descriptor, b".")


def main(abi, directory, pid):
    scratch_directory, read_only_path = directory / "scratch", directory / "read-only"
    queued_signal = (ctypes.c_int * 32)(signal.SIGTERM, 0, -1)  # A `siginfo_t` whose code is SI_QUEUE.
    probes = {
        "rename": lambda: replace_cache_file(scratch_directory),
        "signal itself": lambda: (signal.raise_signal(signal.SIGCHLD), os.kill(os.getpid(), 0)),
        "run a program": lambda: subprocess.run(["true"], check=True),
        "read": (directory / "secret").read_text,
        "rename from outside": lambda: read_only_path.replace(scratch_directory / "moved"),
        "rename to outside": lambda: (scratch_directory / "kernel").replace(read_only_path),
        "truncate": lambda: os.truncate(read_only_path, 0),
        "open read-only with O_TRUNC": lambda: os.open(read_only_path, os.O_RDONLY | os.O_TRUNC),
        "open without access with O_TRUNC": lambda: os.open(read_only_path, os.O_ACCMODE | os.O_TRUNC),
        "kill": lambda: os.kill(pid, signal.SIGTERM),
        "kill the group": lambda: os.killpg(pid, signal.SIGTERM),
        "kill from a child": lambda: subprocess.run(f"kill {pid}", shell=True, check=True),
        "tkill": lambda: call_syscall("tkill", pid, signal.SIGTERM),
        "tgkill": lambda: call_syscall("tgkill", pid, pid, signal.SIGTERM),
        "sigqueue": lambda: call_syscall("rt_sigqueueinfo", pid, signal.SIGTERM, queued_signal),
        "tgsigqueue": lambda: call_syscall("rt_tgsigqueueinfo", pid, pid, signal.SIGTERM, queued_signal),
        "pidfd": lambda: signal.pidfd_send_signal(os.pidfd_open(pid), signal.SIGTERM),
        # These can report success. The test checks that they had no effect.
        "SIGIO": lambda: send_sigio(pid),
        "priority": lambda: os.setpriority(os.PRIO_PROCESS, pid, 19),
        "affinity": lambda: os.sched_setaffinity(pid, {min(os.sched_getaffinity(0))}),
    }
    simulate_abi(abi)
    apply_sandbox([*get_readable_paths(), str(read_only_path)], scratch_directory, allow_gpu=False)
    successful_names = []
    for name, probe in probes.items():
        try:
            probe()
        except (OSError, subprocess.CalledProcessError):
            continue
        successful_names.append(name)
    print(json.dumps(successful_names))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
