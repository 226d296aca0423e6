"""The sandbox that a worker applies to itself before it opens the GPU or receives any code.

Landlock restricts file access, seccomp restricts system calls, and root's capabilities are dropped. None of
these needs a privilege or a user namespace, so the sandbox also works inside an ordinary container. Where
the kernel's Landlock ABI lacks a restriction, seccomp provides it.
"""

import errno
import fcntl
import os
import resource
import shutil
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from py_landlock import Landlock

_STANDARD_DEVICE_PATTERNS = ("null", "zero", "full", "random", "urandom")
_GPU_DEVICE_PATTERNS = ("nvidia*", "dxg")
_REFER_ABI = 2  # Linux 5.19. Earlier ABIs deny every rename between directories.
_SIGNAL_SCOPE_ABI = 6  # Linux 6.12.

DENIED_SYSCALLS = (
    # The network, and the Unix sockets that Landlock does not cover, such as Docker's or an SSH agent's.
    *("connect", "sendmmsg", "io_uring_setup"),
    # Secrets in the kernel's keyrings, and the System V IPC objects of other processes.
    *("keyctl", "add_key", "request_key", "shmget", "shmat", "shmctl", "semget", "semctl", "semop"),
    *("semtimedop", "msgget", "msgctl", "msgsnd", "msgrcv"),
    *("ptrace", "process_vm_readv", "process_vm_writev", "unshare", "setns", "bpf", "perf_event_open"),
    "truncate",  # Landlock covers it only in Linux 6.2 and later.
    *("mq_open", "mq_unlink"),
)
# Compilers and `shutil` make these calls and abort if they fail, so they return success without any effect.
NOOP_SYSCALLS = (
    # Landlock does not cover file metadata.
    *("chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "fchown", "lchown", "fchownat"),
    *("utime", "utimes", "futimesat", "utimensat", "setxattr", "lsetxattr", "fsetxattr", "setxattrat"),
    *("removexattr", "lremovexattr", "fremovexattr", "removexattrat"),
    # No process can leave the worker's process group, so killing the group kills all descendants.
    *("setsid", "setpgid"),
    "ioprio_set",
)
# These calls could slow down any process of the user, so they take effect only if their pid argument is 0.
_SCHEDULING_SYSCALLS = (
    *("sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler"),
    *("migrate_pages", "move_pages"),
)
_SIGNAL_SYSCALLS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
# The commands that direct a descriptor's SIGIO to a process: F_SETOWN, F_SETOWN_EX, FIOSETOWN and SIOCSPGRP.
_SIGNAL_OWNER_COMMANDS = (("fcntl", fcntl.F_SETOWN), ("fcntl", 15), ("ioctl", 0x8901), ("ioctl", 0x8902))
_PR_SET_DUMPABLE = 4
# seccomp compares all 64 bits of an argument, but the kernel ignores the upper half of an `int`.
_INT_MASK = 0xFFFF_FFFF
# Older versions of libseccomp cannot resolve these names. The numbers are the same on x86-64 and Arm.
_RECENT_SYSCALL_NUMBERS = {"fchmodat2": 452, "setxattrat": 463, "removexattrat": 466}


def preload_libraries() -> None:
    """Load the sandbox's C libraries once, before forking. `apply_sandbox` reports a missing library."""
    with suppress(Exception):
        import py_landlock
        import pyprctl  # noqa: F401
        import pyseccomp  # noqa: F401

        py_landlock.get_abi_version()


def configure_termination() -> None:
    """Make this process exit with the fork server, disable core files, and maximize its OOM score."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        import pyprctl

        pyprctl.set_pdeathsig(signal.SIGKILL)
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def apply_sandbox(readable_paths: list[str], scratch_directory: Path, allow_gpu: bool) -> None:
    """Irreversibly restrict this process and its descendants. The process must have only one thread.

    Args:
        readable_paths: The files and directories that may be read and executed.
        scratch_directory: The only directory that may be written to.
        allow_gpu: Allow access to the GPU's device files.
    """
    if sys.platform != "linux":
        raise OSError(f"the platform is {sys.platform}")
    import pyprctl
    from py_landlock import RulesetError

    ruleset = _create_ruleset(readable_paths, scratch_directory, allow_gpu)
    has_signal_scope = ruleset.abi_version >= _SIGNAL_SCOPE_ABI
    try:
        ruleset.apply()
    except RulesetError:
        # Some RHEL 9 kernels report ABI 6 but reject its scopes. Any other cause raises the error again.
        ruleset.allow_all_scope().apply()
        has_signal_scope = False
    if ruleset.abi_version < _REFER_ABI:
        _emulate_renames()
    _restrict_syscalls(restrict_signals=not has_signal_scope)
    # With its capabilities, root can read another process's environment despite Landlock.
    pyprctl.CapState(effective=set(), permitted=set(), inheritable=set()).set_current()


def _create_ruleset(readable_paths: list[str], scratch_directory: Path, allow_gpu: bool) -> "Landlock":
    from py_landlock import AccessFs, Landlock

    ruleset = Landlock(strict=False)
    # The list was made when the parent started, and a path may have been deleted since.
    for path in filter(Path.exists, map(Path, readable_paths)):
        directory_access = AccessFs.READ_DIR if path.is_dir() else AccessFs(0)
        ruleset.add_path_rule(path, access=AccessFs.READ_FILE | AccessFs.EXECUTE | directory_access)
    read_write = AccessFs.READ_FILE | AccessFs.WRITE_FILE
    for pattern in (*_STANDARD_DEVICE_PATTERNS, *(_GPU_DEVICE_PATTERNS if allow_gpu else ())):
        ruleset.add_path_rule(*Path("/dev").glob(pattern), access=read_write | AccessFs.IOCTL_DEV)
    # CUDA names its threads through /proc/self. A rule for it applies only while the directory is open, so
    # this descriptor is never closed.
    os.open("/proc/self", os.O_PATH)
    ruleset.add_path_rule("/proc/self", access=read_write | AccessFs.READ_DIR | AccessFs.TRUNCATE)
    ruleset.add_path_rule(scratch_directory, access=~(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK))
    return ruleset


def _emulate_renames() -> None:
    """Make Python rename a file between directories by copying it. Triton's cache needs such renames."""
    rename = os.replace

    def rename_or_copy(source: Any, destination: Any, **directory_descriptors: int | None) -> None:
        try:
            rename(source, destination, **directory_descriptors)
        except OSError as error:
            if error.errno != errno.EXDEV or directory_descriptors or not Path(os.fsdecode(source)).is_file():
                raise
            # A process may have mapped the destination, so it is replaced and not overwritten.
            staged_path = f"{os.fsdecode(destination)}.{os.urandom(4).hex()}"
            shutil.copyfile(source, staged_path)
            rename(staged_path, destination)
            Path(os.fsdecode(source)).unlink()

    os.rename = os.replace = rename_or_copy  # type: ignore[assignment]


def _restrict_syscalls(restrict_signals: bool) -> None:
    import pyseccomp as seccomp

    syscall_filter = seccomp.SyscallFilter(seccomp.ALLOW)

    def add_rule(error_number: int, name: str, *conditions: object) -> None:
        """Make the system call return `error_number` without running, if all `conditions` hold."""
        number = _RECENT_SYSCALL_NUMBERS.get(name) or seccomp.resolve_syscall(seccomp.Arch.NATIVE, name)
        if number >= 0:  # A negative number means that this architecture has no such call.
            syscall_filter.add_rule(seccomp.ERRNO(error_number), number, *conditions)

    def match_int(argument_index: int, value: int) -> object:
        return seccomp.Arg(argument_index, seccomp.MASKED_EQ, _INT_MASK, value)

    def match_nonzero(argument_index: int) -> object:
        return seccomp.Arg(argument_index, seccomp.NE, 0)

    for name in DENIED_SYSCALLS:
        add_rule(errno.EACCES, name)
    for name in NOOP_SYSCALLS:
        add_rule(0, name)
    for name in _SCHEDULING_SYSCALLS:
        add_rule(0, name, match_nonzero(0))
    for argument_index in (0, 1):  # Only `setpriority(PRIO_PROCESS, 0, ...)` is limited to the caller.
        add_rule(0, "setpriority", match_nonzero(argument_index))
    # CUDA creates a Unix socket. Datagram sockets are denied, since they can send without `connect`.
    for name in ("socket", "socketpair"):
        add_rule(errno.EACCES, name, seccomp.Arg(0, seccomp.NE, socket.AF_UNIX))
        for socket_type in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            add_rule(errno.EACCES, name, seccomp.Arg(1, seccomp.MASKED_EQ, 0xF, socket_type))
    # Before Linux 6.2, O_TRUNC with an access mode that does not write truncates a read-only file.
    for name, flags_index in (("open", 1), ("openat", 2)):
        for access_mode in (os.O_RDONLY, os.O_ACCMODE):
            mask, flags = os.O_ACCMODE | os.O_TRUNC, access_mode | os.O_TRUNC
            add_rule(errno.EACCES, name, seccomp.Arg(flags_index, seccomp.MASKED_EQ, mask, flags))
    add_rule(errno.ENOSYS, "openat2")
    # The parent sets the memory limit from outside.
    add_rule(errno.EPERM, "setrlimit", match_int(0, resource.RLIMIT_DATA))
    add_rule(errno.EPERM, "prlimit64", match_int(1, resource.RLIMIT_DATA), match_nonzero(2))
    add_rule(errno.EPERM, "prlimit64", match_nonzero(0))
    # The supervisor samples the disk usage, so a program must neither fill a disk instantly nor hide its
    # open files. `posix_fallocate` falls back to writing.
    add_rule(errno.EOPNOTSUPP, "fallocate")
    add_rule(0, "prctl", match_int(0, _PR_SET_DUMPABLE))
    if restrict_signals:
        # seccomp cannot tell a descendant from another process, so only the worker can be signaled.
        for name in _SIGNAL_SYSCALLS:
            add_rule(errno.EPERM, name, seccomp.Arg(0, seccomp.NE, os.getpid()))
        add_rule(errno.EPERM, "pidfd_send_signal")
        for name, command in _SIGNAL_OWNER_COMMANDS:
            add_rule(errno.EPERM, name, match_int(1, command))
    syscall_filter.load()
