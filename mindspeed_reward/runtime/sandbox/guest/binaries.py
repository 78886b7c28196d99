"""Runs a compiled program on many cases from one confined process.

Forking and confining a Python process costs more than a small case does. Spawning from one that is confined already
costs no more than a shell's own loop.
"""

from __future__ import annotations

import os
import time

from . import processes
from .notes import Notes

# The most input and output that one launcher handles. It writes both to files, whose size the kernel caps.
_MOST_BYTES = 1 << 20


def launch_cases(
    command: list[str], later_inputs: list[str], quick_seconds: float, output_left: int, meter: memoryview, notes: Notes
) -> None:
    """Run case after case, until one is not quick and clean. This process then ends as that case's did.

    The first input is in the stream already. Each earlier case's output goes into a note. The last one's stays in the
    streams, for the supervisor to judge as it does any run. `meter[0]` has the CPU seconds spent before that case.
    """
    processes.allow_inspection(False)
    processes.adopt_orphans()
    environment = dict(os.environb)
    room = min(output_left // 8, _MOST_BYTES)  # A note may spend six bytes on one.
    children_seconds = 0.0
    for following in [*later_inputs, None]:
        meter[0] = time.process_time() + children_seconds  # type: ignore[call-overload]
        started = time.monotonic()
        _, status, usage = os.wait4(os.posix_spawn(command[0], command, environment, setpgroup=0), 0)
        is_quick = time.monotonic() - started < quick_seconds
        children_seconds += usage.ru_utime + usage.ru_stime
        size = os.fstat(1).st_size
        room -= size + len(following or "") + 4  # A note has a few bytes of its own.
        if following is None or status or not is_quick or room < 0 or os.fstat(2).st_size or _has_children():
            processes.exit_as(os.waitstatus_to_exitcode(status))
        notes.write("output", os.pread(1, size, 0).decode(errors="replace"))
        _reset_streams(following)


def _reset_streams(given: str) -> None:
    for stream in (0, 1):
        os.ftruncate(stream, 0)
        os.lseek(stream, 0, os.SEEK_SET)
    os.pwrite(0, given.encode(errors="replace"), 0)


def _has_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True
