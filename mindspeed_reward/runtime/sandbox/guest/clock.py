"""How much time a program has used: its CPU time and its sleep, but not its waits for a core or a disk."""

from __future__ import annotations

import mmap
import time

from . import processes

TICK_SECONDS = 0.05
# The slots of a meter: the CPU seconds spent on messages, whether a reply is awaited, and requests made of the program.
LINK_SECONDS, IS_WAITING, CONTACTS = range(3)


def new_meter() -> memoryview:
    """Three numbers that a child writes and the supervisor reads. Only children forked later have them."""
    return memoryview(mmap.mmap(-1, 24)).cast("d")  # type: ignore[return-value]


class Clock:
    """The time of one run, split between the program and its tests. The messages between them count as the tests'."""

    def __init__(self, may_stop_itself: bool) -> None:
        # A stopped process is waiting for someone outside, unless the program is one that sends signals.
        self._idle_states = b"SZXTt" if may_stop_itself else b"SZX"
        self._examiner = 0
        self._program_meter = self._tests_meter = [0.0, 1.0, 0.0]
        self._looked = time.monotonic()
        # Each pair is the program's and the tests'.
        self._ended_cpu = [0.0, 0.0]
        self._cpu = [0.0, 0.0]
        self._asleep = [0.0, 0.0]

    def add_tests(self, examiner: int, program_meter: memoryview, tests_meter: memoryview) -> None:
        self._examiner = examiner
        self._program_meter, self._tests_meter = program_meter, tests_meter  # type: ignore[assignment]

    @property
    def program_seconds(self) -> float:
        return self._cpu[0] + self._asleep[0] - self._link_seconds()

    @property
    def tests_seconds(self) -> float:
        return self._cpu[1] + self._asleep[1] + self._link_seconds()

    def add_ended(self, pid: int, cpu_seconds: float) -> None:
        side = pid == self._examiner
        self._ended_cpu[side] += cpu_seconds
        self._cpu[side] = max(self._cpu[side], self._ended_cpu[side])

    def look(self, running: list[processes.Process]) -> None:
        """Call this at each tick, with all the processes of the run."""
        now = time.monotonic()
        cpu = list(self._ended_cpu)
        for process in running:
            cpu[process.root == self._examiner] += process.cpu_seconds
        has_computed = cpu[0] > self._cpu[0] or cpu[1] > self._cpu[1]
        self._cpu = list(map(max, cpu, self._cpu))
        if not has_computed and all(state in self._idle_states for one in running for state in processes.states(one)):
            # A long gap means that we were paused, and so perhaps was the program.
            self._asleep[not self._tests_meter[IS_WAITING]] += min(now - self._looked, 4 * TICK_SECONDS)
        self._looked = now

    def _link_seconds(self) -> float:
        # The program can write what it likes here. That only moves its time to the tests' limit.
        claimed = self._program_meter[LINK_SECONDS]
        return min(claimed, self._cpu[0]) if claimed > 0 else 0.0
