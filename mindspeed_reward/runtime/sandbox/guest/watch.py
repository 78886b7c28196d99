"""Waiting for a child of the supervisor, and stopping it at its limits."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable

from . import processes
from .clock import TICK_SECONDS, Clock
from .confinement import Limits


class StarvedError(Exception):
    """The job's wall-clock time is over, and the program has not had its own time."""


class Watch:
    """Watches each run of one job."""

    def __init__(self, job: dict) -> None:
        self._folders = job["folders"]
        self._wall_seconds = job["wall_seconds"]
        self._deadline = time.monotonic() + job["wall_seconds"]
        # A program starts as a copy of this process, with all the inputs in it. That memory is not held against it.
        self._own_resident = processes.own_memory()[1]
        # Our output loses its reader when the scorer's process dies, even if that was before we started.
        self._output = select.poll()
        self._output.register(1, 0)
        self.examiner = 0
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGCHLD, signal.SIGTERM])

    def wait(
        self, child: int, limits: Limits, clock: Clock, overtime: Callable[[], str], partner: int = 0
    ) -> tuple[dict[int, int], str]:
        """Give the exit statuses of `child` and its `partner`, if they ended, and the limit that was breached, if any.

        `overtime` reads the clock, and names the limit on time that has run out.
        """
        statuses: dict[int, int] = {}
        next_look = time.monotonic() + TICK_SECONDS
        while True:
            others_run = _reap(clock, statuses, (child, partner))
            if child in statuses:
                # Usually nothing else runs, and /proc need not be searched.
                return statuses, overtime() or (self._breach(processes.descendants(), limits) if others_run else "")
            if time.monotonic() >= next_look:
                running = processes.descendants()
                clock.look(running)
                if breach := self._breach(running, limits) or overtime():
                    return statuses, breach
                if partner in statuses:  # What it started may hold its pipe open, and so keep the tests waiting.
                    processes.kill_descendants(sparing=child)
                if time.monotonic() > self._deadline:
                    raise StarvedError(f"the program was still waiting for its CPU time after {self._wall_seconds:g} s")
                next_look = time.monotonic() + TICK_SECONDS
            woken = signal.sigtimedwait([signal.SIGCHLD, signal.SIGTERM], TICK_SECONDS)
            if (woken and woken.si_signo == signal.SIGTERM) or self._output.poll(0):
                processes.end_descendants()
                os._exit(128 + signal.SIGTERM)

    def _breach(self, running: list[processes.Process], limits: Limits) -> str:
        if sum(process.threads - (process.pid == self.examiner) for process in running) > limits.processes:
            return "process_limit"
        used = sum(max(0, process.resident_bytes - self._own_resident) for process in running)
        return "memory_limit" if used + _size_of(self._folders) > limits.memory_bytes else ""


def _reap(clock: Clock, statuses: dict[int, int], awaited: tuple[int, int]) -> bool:
    """Collect the children that have ended, and say whether any is left."""
    try:
        while True:
            pid, status, usage = os.wait4(-1, os.WNOHANG)
            if not pid:
                return True
            clock.add_ended(pid, usage.ru_utime + usage.ru_stime)
            if pid in awaited:
                statuses[pid] = os.waitstatus_to_exitcode(status)
    except ChildProcessError:
        return False


def _size_of(folders: list[str]) -> int:
    """The bytes in the folders, without what is mounted below them: a Python under /tmp is not the program's."""
    size, pending = 0, list(folders)
    while pending:
        folder = pending.pop()
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            device = os.stat(folder).st_dev
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False) and status.st_dev != device:
                    continue
                size += 4096 + status.st_size
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
    return size
