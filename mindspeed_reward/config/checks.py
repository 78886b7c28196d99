"""The settings of the scorers that check an answer, a layout or a program, or call the user's own function."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from mindspeed_reward.config.base import ScorerSettings


class MathSettings(ScorerSettings):
    type: Literal["math"] = "math"
    # The column with the gold answer: a number, LaTeX, or a list of right answers.
    answer: str = "answer"
    require_box: bool = False
    timeout: float = Field(default=5, gt=0)
    memory_mb: int = Field(default=1024, ge=64)
    # Processes; None is one a core, up to 16.
    workers: int | None = Field(default=None, ge=1)


class FormatSettings(ScorerSettings):
    type: Literal["format"] = "format"
    style: Literal["think_answer", "think", "boxed"] = "think_answer"
    # A regular expression to search for, in place of `style`.
    pattern: str | None = None
    # For a chat template that ends the prompt with `<think>`, which a row's messages do not show.
    template_opens_think: bool = False
    timeout: float = Field(default=2, gt=0)

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _one_rule(self) -> "FormatSettings":
        if self.pattern is not None and self.style != "think_answer":
            raise ValueError("give either `style` or `pattern`; for both, use two scorers")
        return self


class CodeSettings(ScorerSettings):
    type: Literal["code"] = "code"
    # The column with the tests: assertions, or input and output cases.
    tests: str = "tests"
    credit: Literal["all", "share"] = "all"
    # `auto` is bubblewrap, or `process` with a warning where bubblewrap cannot start.
    sandbox: Literal["auto", "bubblewrap", "process", "e2b"] = "auto"
    timeout: float = Field(default=10, gt=0)
    memory_mb: int = Field(default=1024, ge=64)
    # Processes and threads that one program may have at once.
    max_processes: int = Field(default=16, ge=1)
    max_output_mb: float = Field(default=16, gt=0)
    # Programs at once; None is one a core, up to 16, or 16 on E2B.
    workers: int | None = Field(default=None, ge=1)
    e2b_template: str | None = None


class PythonSettings(ScorerSettings):
    type: Literal["python"] = "python"
    # "file.py:name", "package.module:name", or the callable itself.
    function: str | Callable[..., Any]
    batch: bool = False
    # None is `processes` for a path, and `caller` for a callable.
    run_in: Literal["processes", "threads", "caller"] | None = None
    # Calls at once; None is one process a core (up to 16), or 32 threads or coroutines.
    workers: int | None = Field(default=None, ge=1)

    @field_validator("function")
    @classmethod
    def _names_a_function(cls, function: str | Callable[..., Any]) -> str | Callable[..., Any]:
        if isinstance(function, str):
            source, _, name = function.rpartition(":")
            if not source or not all(part.isidentifier() for part in name.split(".")):
                raise ValueError(f'expected "file.py:name" or "package.module:name", not {function!r}')
        return function

    def relative_to(self, folder: Path) -> "PythonSettings":
        """These settings, with the function's file made absolute."""
        if not isinstance(self.function, str):
            return self
        source, _, name = self.function.rpartition(":")
        if not source.endswith(".py"):
            return self
        return self.model_copy(update={"function": f"{(folder / Path(source).expanduser()).resolve()}:{name}"})
