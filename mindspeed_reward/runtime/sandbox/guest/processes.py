"""Finding, confining and ending the processes below this one, on Linux."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import sys
import time
from collections import namedtuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_KEEPCAPS = 8
_PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP = 28, 4
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 47, 2
_CAP_DAC_OVERRIDE = 1
_CAPABILITY_VERSION = 0x20080522
# An operator, a scheduler or the kernel's OOM killer sends these. A crash ends with another, such as SIGSEGV.
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)

_libc = ctypes.CDLL(None, use_errno=True)

# `root` is the child of ours that it descends from. `cpu_seconds` includes the children that it has waited for.
Process = namedtuple("Process", "pid root state threads resident_bytes cpu_seconds")


def _prctl(option: int, value: int, second: int = 0) -> None:
    if sys.platform == "linux":
        _libc.prctl(option, *map(ctypes.c_ulong, (value, second, 0, 0)))


def adopt_orphans() -> None:
    """Keep every descendant below this process, even one whose parent has exited."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def allow_inspection(allowed: bool) -> None:
    """Whether the same user's processes may open this one's memory and files through /proc."""
    _prctl(_PR_SET_DUMPABLE, allowed)


def drop_privileges(user: int | None, keep_file_access: bool) -> None:
    """Give up root for `user`, if there is one. The kernel applies no process limit to root.

    `keep_file_access` is for a Python or a compiler that is installed where only root can reach it.
    """
    if user is not None:
        if keep_file_access:  # Or else access(2), by which compilers find their parts, would ignore the capability.
            _prctl(_PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP)
        _prctl(_PR_SET_KEEPCAPS, keep_file_access)
        os.setgroups([])
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    kept = 1 << _CAP_DAC_OVERRIDE
    if keep_file_access and _libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept, kept)) == 0:
        _prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, _CAP_DAC_OVERRIDE)  # For the programs that this one starts.
    else:
        _libc.capset(header, (ctypes.c_uint32 * 6)())
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def memory_file() -> int:
    """A file with no name, which a program can open again as /dev/stdin or /dev/stdout."""
    descriptor = _libc.memfd_create(b"stream", 1)  # Some builds of Python have no os.memfd_create.
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


def own_memory() -> tuple[int, int]:
    """This process's address space and resident memory, in bytes."""
    with open("/proc/self/statm") as statm:
        size, resident = (int(pages) * os.sysconf("SC_PAGE_SIZE") for pages in statm.read().split()[:2])
    return size, resident


def descendants() -> list[Process]:
    children: dict[int, list[tuple[int, list[bytes]]]] = {}
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        if name.isdigit() and (fields := _stat_fields(f"/proc/{name}")):
            children.setdefault(int(fields[1]), []).append((int(name), fields))
    found = [_process(pid, pid, fields) for pid, fields in children.pop(os.getpid(), ())]
    for parent in found:
        found.extend(_process(pid, parent.root, fields) for pid, fields in children.pop(parent.pid, ()))
    return found


def states(process: Process) -> bytes:
    """The kernel's letter for the state of each thread, such as R for runnable and S for sleeping."""
    if process.threads == 1:
        return process.state
    try:
        threads = os.listdir(f"/proc/{process.pid}/task")
    except OSError:
        return b""
    return b"".join(fields[0] for thread in threads if (fields := _stat_fields(f"/proc/{process.pid}/task/{thread}")))


def _stat_fields(folder: str) -> list[bytes]:
    """The fields of a `stat` file from the state on, or none if the process has gone."""
    try:
        with open(f"{folder}/stat", "rb", buffering=0) as stat:
            return stat.read(4096).rpartition(b")")[2].split()
    except OSError:
        return []


def _process(pid: int, root: int, fields: list[bytes]) -> Process:
    resident_bytes = int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    cpu_seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return Process(pid, root, fields[0], int(fields[17]), resident_bytes, cpu_seconds)


def kill_descendants(sparing: int = 0) -> None:
    for process in descendants():
        if process.pid != sparing:
            with contextlib.suppress(OSError):
                os.kill(process.pid, signal.SIGKILL)


def end_descendants() -> None:
    """Kill and reap everything below this process, which must have called `adopt_orphans`."""
    deadline = time.monotonic() + 20
    with contextlib.suppress(ChildProcessError):  # None is left.
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                kill_descendants()
                time.sleep(0.001)


def exit_as(status: int) -> NoReturn:
    """End the way that a child did. `status` is an exit status, or the negative number of a signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
    os._exit(status)


def is_outside_kill(status: int) -> bool:
    """`status` is an exit status, or the negative number of a signal."""
    return -status in _OUTSIDE_SIGNALS


def describe_exit(status: int) -> str:
    """`status` is an exit status, or the negative number of a signal."""
    if status >= 0:
        return f"exited with status {status}"
    names = {int(known): known.name for known in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
