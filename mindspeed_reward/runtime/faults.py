"""Faults of the machine, which must never be scored as wrong answers. The pool and the sandbox share these rules."""

import signal

# How often work is tried when the machine keeps disturbing it.
ATTEMPTS = 4
# An operator, a scheduler or the kernel's OOM killer sends these. A crash ends with another, such as SIGSEGV.
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


class MachineFault(Exception):
    """The machine kept a row's work from finishing. It is not a RewardError, so it fails only that row."""


def is_outside_kill(status: int) -> bool:
    """`status` is an exit status, or the negative number of a signal."""
    return -status in _OUTSIDE_SIGNALS


def backstop_seconds(limit: float) -> float:
    """The wall-clock time after which we give up on work that has not yet had its `limit` of CPU time."""
    return 20 * limit + 30
