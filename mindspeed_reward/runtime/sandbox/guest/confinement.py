"""Starting a child of the supervisor with its limits, its own user and, if the job has them, Landlock and seccomp."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import resource
import signal
import sys
from collections import namedtuple
from collections.abc import Callable
from importlib import import_module

from . import processes
from .notes import Notes

# What one run may use. `address_bytes` and `data_bytes` are the kernel's caps on each process, or 0 for none.
Limits = namedtuple("Limits", "memory_bytes file_bytes processes address_bytes data_bytes")

_LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF, _PATH_BENEATH, _READ = 445, 446, 1, 0b1100
_PR_SET_SECCOMP, _SECCOMP_FILTER = 22, 2

_libc = ctypes.CDLL(None, use_errno=True)


class Confinement:
    """Forks the processes that run a response or its tests."""

    def __init__(self, job: dict) -> None:
        self._job = job
        self._user = _choose_user(job["folders"])
        self._needs_file_access = self._user is not None and not all(map(_is_open_to_all, job["installs"]))
        # A child that could not be confined says so here. It unmaps its own copy before any program runs.
        self._failure = mmap.mmap(-1, 300)
        if job["landlock"]:
            _keep_locks_in_memory()
            if "multiprocessing" in (job["code"] or ""):  # Its `Value` and `Array` would look for room in /dev/shm.
                import_module("multiprocessing.heap").Arena._dir_candidates = []

    def start(
        self, body: Callable[[Notes], None], streams: list[int], limits: Limits, read_tests: Callable | None = None
    ) -> int:
        """Run `body` in a child. `streams` are its input, output, errors and notes. `read_tests` is for the tests'."""
        if child := os.fork():
            return child
        status, notes = 1, Notes(streams[3])
        try:
            try:
                if read_tests:
                    read_tests()
                _use_streams(streams)
                self._confine(limits, is_program=read_tests is None)
            except BaseException as error:
                self._failure.write(f"{type(error).__name__}: {error}".encode()[:300])
                raise
            self._failure.close()
            status = _exit_status_of(body, notes)
        finally:
            os._exit(status)

    def raise_if_failed(self) -> None:
        if self._failure[0]:
            raise OSError(f"a process could not be confined: {self._failure[:].rstrip(bytes(1)).decode('latin-1')}")

    def _confine(self, limits: Limits, is_program: bool) -> None:
        os.setsid()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores it.
        processes.drop_privileges(self._user, self._needs_file_access)
        processes.allow_inspection(is_program)  # A program needs it for /dev/stdin.
        processes.die_with_parent()
        if landlock := self._job["landlock"]:
            _enter_landlock(landlock["ruleset"])
            _load_filter(landlock["filter"])
            runs_response = is_program or self._job["in_one_process"]
            if runs_response and self._user is None:
                _load_filter(landlock["owners_filter"])
        caps = {
            resource.RLIMIT_AS: limits.address_bytes,
            resource.RLIMIT_DATA: limits.data_bytes,
            # Never reached under a supervisor. It ends a process that has outlived one which was killed.
            resource.RLIMIT_CPU: min(int(self._job["wall_seconds"]) + 60, 10**8),
            resource.RLIMIT_FSIZE: limits.file_bytes + 1,
            # Just above the limit, so that the supervisor sees it passed even once the program itself has exited.
            resource.RLIMIT_NPROC: limits.processes + 3 + (not self._job["inputs"]) + self._job["other_tasks"],
        }
        for kind, cap in caps.items():
            if cap:
                with contextlib.suppress(ValueError):  # A lower limit is already in force.
                    resource.setrlimit(kind, (cap, cap))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _use_streams(streams: list[int]) -> None:
    for number, stream in enumerate(streams[:3]):
        os.dup2(stream, number)
    sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.__stdin__, sys.__stdout__ = sys.stdin, sys.stdout  # type: ignore[misc, assignment]


def _exit_status_of(body: Callable[[Notes], None], notes: Notes) -> int:
    status = 0
    try:
        body(notes)
    except SystemExit as exit:
        status = exit.code % 256 if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException as error:
        status = 1
        notes.write_error(error)
    for printed in (sys.stdout, sys.__stdout__):
        with contextlib.suppress(Exception):
            printed.flush()  # type: ignore[union-attr]
    return status


def _choose_user(folders: list[str]) -> int | None:
    """For root, an id that nothing else runs under, so that the kernel counts this program's processes alone."""
    if os.geteuid() != 0:
        return None
    chance = int.from_bytes(os.urandom(4), "big")
    for user in (2**30 + chance % 2**29, 61184 + chance % 4336):  # A container may have only 65,536 ids.
        with contextlib.suppress(OSError):
            for folder in folders:
                os.chown(folder, -1, user)
                os.chmod(folder, 0o770)
            return user
    return None  # Root of a namespace with a single id, who is an ordinary user outside it.


def _is_open_to_all(path: str) -> bool:
    """Whether any user may reach `path`. One under /root, as pyenv's Python or rustup's compiler may be, is not."""
    parent = os.path.dirname(path)
    return bool(os.stat(path).st_mode & 0o001) and (parent == path or _is_open_to_all(parent))


def _enter_landlock(ruleset: int) -> None:
    """Enter the ruleset that the scorer built, with this process's own part of /proc added."""
    own = os.open("/proc/self", os.O_PATH)
    os.set_inheritable(own, True)  # It stays open, or the kernel may forget the folder that the rule is tied to.
    rule = _READ.to_bytes(8, sys.byteorder) + own.to_bytes(4, sys.byteorder)
    _check(_libc.syscall(_LANDLOCK_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0))
    _check(_libc.syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)  # With it, a program could add rules for the next case.


def _load_filter(compiled: bytes) -> None:
    """Load a seccomp filter that libseccomp compiled."""
    instructions = ctypes.create_string_buffer(compiled)
    program = (ctypes.c_ulong * 2)(len(compiled) // 8, ctypes.addressof(instructions))
    _check(_libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_FILTER), program, 0, 0))


def _check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _keep_locks_in_memory() -> None:
    """Let `multiprocessing` work without /dev/shm, which Landlock hides as it holds other processes' data."""
    import _multiprocessing

    named = _multiprocessing.SemLock
    pages = []

    class SemLock(named):  # type: ignore[valid-type, misc]
        def __new__(cls, kind: int, value: int, most: int, *_: object) -> object:  # type: ignore[misc]
            pages.append(mmap.mmap(-1, 64))
            address = ctypes.addressof(ctypes.c_char.from_buffer(pages[-1]))
            _check(_libc.sem_init(ctypes.c_void_p(address), 1, value))
            return named._rebuild(address, kind, most, None)  # type: ignore[attr-defined]

    _multiprocessing.SemLock = SemLock  # type: ignore[misc]
