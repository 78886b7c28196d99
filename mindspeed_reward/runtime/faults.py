"""Faults of the machine, which must never be scored as wrong answers. The pool and the sandbox share these rules."""

# How often work is tried when the machine keeps disturbing it.
ATTEMPTS = 4


class MachineFault(Exception):
    """The machine kept a row's work from finishing. It is not a RewardError, so it fails only that row."""


def backstop_seconds(limit: float) -> float:
    """The wall-clock time after which we give up on work that has not yet had its `limit` of CPU time."""
    return 20 * limit + 30
