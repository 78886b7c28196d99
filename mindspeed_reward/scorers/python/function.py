"""Loading a user's reward function, giving it its arguments, and reading what it returns."""

import asyncio
import inspect
import pickle
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.rows.columns import MISSING, find_column
from mindspeed_reward.runtime.references import load_reference
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.results import as_score, as_scores, failures
from mindspeed_reward.types import Score

_ROW_ARGUMENTS = ("prompt", "response")
_BATCH_ARGUMENTS = ("prompts", "completions")
# What a function gets if it names it, and the row has no such column.
_ATTRIBUTES: dict[str, Callable[[Sample], Any]] = {
    "id": lambda sample: sample.id,
    "index": lambda sample: sample.index,
    "group": lambda sample: sample.group,
    "prompt_ids": lambda sample: sample.prompt_ids,
    "response_ids": lambda sample: sample.response_ids,
    "completion_ids": lambda sample: sample.response_ids,
    "messages": lambda sample: sample.messages,
    "scores": lambda sample: dict(sample.scores or {}),
}
# These keep the function's own default for a row that has none.
_CONTEXT: dict[str, Callable[[Sample], Any]] = {
    "tools": lambda sample: sample.tools or [],
    "images": lambda sample: [str(i.source) if isinstance(i.source, Path) else i.source for i in sample.images],
}


class Arguments(NamedTuple):
    """The arguments of one call, and how many rows it is for."""

    by_position: list[Any]
    by_name: dict[str, Any]
    rows: int


class Signature:
    """What a function asks for. It holds no function, so a pool's process can send it back."""

    def __init__(self, function: Callable[..., Any], batch: bool, fixed: Mapping[str, Any]) -> None:
        self._batch = batch
        self._leading = _BATCH_ARGUMENTS if batch else _ROW_ARGUMENTS
        self._fixed_names = set(fixed)
        target = getattr(function, "forward", function)  # A torch module hides its signature.
        self.is_async = any(map(inspect.iscoroutinefunction, (target, type(target).__call__)))
        try:
            parameters = list(inspect.signature(target).parameters.values())
        except (TypeError, ValueError):
            parameters = list(inspect.signature(lambda *_, **columns: None).parameters.values())
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._refuse_the_other_form({parameter.name for parameter in named})
        by_name = any(p.name in self._leading and p.kind is not p.POSITIONAL_ONLY for p in named)
        self._by_position = not by_name and any(p.kind < p.KEYWORD_ONLY for p in parameters)
        if self._by_position:
            positional = [p.name for p in named if p.kind < p.KEYWORD_ONLY]
            if positional and positional[0] in ("messages", "scores"):
                self._by_position = False
            elif sum(2 if p.kind is p.VAR_POSITIONAL else p.kind < p.KEYWORD_ONLY for p in parameters) < 2:
                raise ConfigError(f"the reward function must take ({', '.join(self._leading)}, **columns)")
            else:
                named = [p for place, p in enumerate(named) if place >= 2 or p.kind is p.KEYWORD_ONLY]
        self.named = [parameter.name for parameter in named]
        for name in fixed:
            if name in self._leading or not self._accepts(name):
                raise ConfigError(f"`kwargs` has {name!r}, which is not a further argument of the reward function")
        self.named = [name for name in self.named if name not in fixed]
        self._without_default = {p.name for p in named if p.default is p.empty}
        always_given = (*self._leading, *_ATTRIBUTES, *_CONTEXT)
        self.required_columns = [n for n in self.named if n in self._without_default and n not in always_given]

    def arguments(self, samples: Sequence[Sample]) -> Arguments:
        """The arguments for a batch, or for a list of one sample."""
        rows = [self._columns(sample) for sample in samples]
        prompts, responses = zip(*map(_prompt_and_response, samples), strict=True)
        if self._batch:
            leading: list[Any] = [list(prompts), list(responses)]
            names = dict.fromkeys(name for row in rows for name in row)
            columns = {name: [row.get(name) for row in rows] for name in names}
        else:
            leading, columns = [prompts[0], samples[0].response_text], rows[0]
        if self._by_position:
            return Arguments(leading, columns, len(samples))
        offered = zip(self._leading, leading, strict=True)
        return Arguments([], columns | {name: value for name, value in offered if self._accepts(name)}, len(samples))

    def _accepts(self, name: str) -> bool:
        return self._takes_any or name in self.named

    def _columns(self, sample: Sample) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        if self._takes_any:
            for name, value in sample.columns.items():
                columns[str(name)] = value
                columns.setdefault(str(name).lower(), value)
        for name in self.named:
            if (value := find_column(sample, name)) is not MISSING:
                columns[name] = value
            elif name in _ATTRIBUTES:
                columns[name] = _ATTRIBUTES[name](sample)
            elif name in _CONTEXT and ((value := _CONTEXT[name](sample)) or name in self._without_default):
                columns[name] = value
        return {key: value for key, value in columns.items() if key not in (*self._leading, *self._fixed_names)}

    def _refuse_the_other_form(self, names: set[str]) -> None:
        if not self._batch and "completions" in names and "response" not in names:
            raise ConfigError("the reward function takes `completions`, as TRL's do. Set `batch: true`.")
        if self._batch and "response" in names and "completions" not in names:
            raise ConfigError("the reward function takes one `response`, but a batch is `completions`. Remove `batch`.")


def _prompt_and_response(sample: Sample) -> tuple[Any, Any]:
    """Of a whole conversation, a function's prompt is all that precedes the last assistant turn."""
    if sample.after is None:
        return sample.prompt, sample.response
    *earlier, last = sample.response_messages
    return [*sample.prompt_messages, *earlier], [last]


class RewardFunction:
    """A user's function, loaded, with its fixed arguments."""

    def __init__(self, function: str | Callable[..., Any], batch: bool, fixed: Mapping[str, Any]) -> None:
        self._function = load_reference(function) if isinstance(function, str) else function
        if isinstance(function, str) and (not callable(self._function) or inspect.isclass(self._function)):
            kind = type(self._function).__name__
            raise ConfigError(f"{function} is a {kind}. Name a function, or an object that can be called.")
        self._batch, self._fixed = batch, fixed
        self.signature = Signature(self._function, batch, fixed)

    def call(self, arguments: Arguments) -> list[Score] | Awaitable[Any]:
        """The scores, or what an async function returned, for `finish`."""
        try:
            returned = self._function(*arguments.by_position, **arguments.by_name, **self._fixed)
            return returned if inspect.isawaitable(returned) else self._read(returned, arguments.rows)
        except (Exception, SystemExit) as error:
            return failures(error, arguments.rows)

    async def finish(self, returned: Awaitable[Any], rows: int) -> list[Score]:
        try:
            return self._read(await returned, rows)
        except (Exception, SystemExit, KeyboardInterrupt) as error:  # the last two would stop the loop
            return failures(error, rows)

    def _read(self, returned: Any, rows: int) -> list[Score]:
        scores = as_scores(returned, rows, "the function") if self._batch else [as_score(returned, "the function")]
        return [score if score.reason or score.error else replace(score, reason=_reason(score)) for score in scores]


def _reason(score: Score) -> str:
    """The `reason` that the function returned beside its score, or else the score itself."""
    given = score.extras.get("reason")
    return given if isinstance(given, str) else f"The function returned {score.value}."


def load_in_process(definition: bytes) -> Callable[[tuple[int, bytes] | None], Any]:
    """For a pool's process. Its handler takes a count of rows and pickled Arguments, or None to give the Signature."""
    function = RewardFunction(*pickle.loads(definition))
    loop = asyncio.new_event_loop()

    def handle(request: tuple[int, bytes] | None) -> Any:
        if request is None:
            return function.signature
        rows, pickled = request
        try:
            scores = function.call(pickle.loads(pickled))
            return scores if isinstance(scores, list) else loop.run_until_complete(function.finish(scores, rows))
        except BaseException as error:
            return failures(error, rows)

    return handle
