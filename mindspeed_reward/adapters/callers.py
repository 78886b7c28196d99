"""The last resort for what a trainer knows and does not pass: the variables of the calls that led to ours.

An adapter raises where a search finds nothing and the reward would depend on it.
"""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


def callers_variable(function: str, variable: str, missing: Any = None) -> Any:
    """A variable of the nearest caller with this name, or else `missing`."""
    frame = next((frame for frame in _frames() if frame.f_code.co_name == function), None)
    return missing if frame is None else frame.f_locals.get(variable, missing)


def callers_value(fits: Callable[[Any], object]) -> Any:
    """The nearest caller's variable that `fits`, or None. A value on which `fits` raises does not fit."""
    for frame in _frames():
        if frame.f_locals is frame.f_globals:
            continue
        for value in list(frame.f_locals.values()):
            try:
                if fits(value):
                    return value
            except Exception:
                continue
    return None


def calling_trainer(state: Any) -> Any:
    """The transformers `Trainer` whose `state` this is, or None."""
    return (
        None if state is None else callers_value(lambda value: vars(value)["state"] is state and hasattr(value, "args"))
    )


def step_fields(state: Any, trainer: Any) -> dict[str, Any]:
    """A sample's `trainer_step` and `evaluating`, under a transformers `Trainer`."""
    training = getattr(getattr(trainer, "model", None), "training", None)
    step = getattr(state, "global_step", None)
    return {
        # It counts finished steps, and logs this batch under the next number.
        "trainer_step": step + (training is not False) if isinstance(step, int) else None,
        "evaluating": None if training is None else not training,
    }


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back
