"""What every teacher route has in common: sequences come in, and each is read in one way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mindspeed_reward.engine.interface import LogProbs
from mindspeed_reward.errors import InputError
from mindspeed_reward.scorers.teacher import MAX_TOP_K, check_value_count
from mindspeed_reward.types import TokenArrays

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TopK = Annotated[int, Field(ge=0, le=MAX_TOP_K)]
Temperature = Annotated[float, Field(ge=0, allow_inf_nan=False)]
# Enough digits for a float32 to be read back unchanged.
FLOAT = "%.9g"
_POSITIONS_IN_A_CHUNK = 256

_Fields = TypeVar("_Fields", bound="RequestFields")


class RequestFields(BaseModel):
    """A JSON object of a request. A key that we do not know, such as `top_p`, changes no log-probability."""

    model_config = ConfigDict(strict=True, extra="ignore", protected_namespaces=())
    # Keys that would change the answer, and that we do not support.
    refused: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: Any) -> Any:
        if isinstance(given, dict) and (key := next((key for key in cls.refused if given.get(key)), None)):
            raise ValueError(f"`{key}` is not supported by a teacher")
        return given

    @classmethod
    def parse(cls: type[_Fields], body: dict[str, Any]) -> _Fields:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
            place = ".".join(str(part) for part in problem["loc"] if isinstance(part, int) or part.isidentifier())
            message = problem["msg"].removeprefix("Value error, ")
            raise InputError(f"In the body, {place}: {message}." if place else f"In the body, {message}.") from None


@dataclass(frozen=True)
class Scored:
    """One sequence with the teacher's results. `arrays` has a row for each token from `read.start` on."""

    tokens: Sequence[int]
    read: LogProbs
    arrays: TokenArrays
    # The likeliest token after the sequence, if one was asked for. The arrays then have one more row, about it.
    next_id: int | None
    next_text: str

    @property
    def next_ids(self) -> list[int]:
        return [] if self.next_id is None else [self.next_id]

    def chunks(self, *names: str) -> Iterator[Iterator[tuple[Any, ...]]]:
        """The token and the named arrays' rows at each position, a few at a time, so that no reply is held whole."""
        read = self.tokens[self.read.start :]
        for start in range(0, len(read), _POSITIONS_IN_A_CHUNK):
            tokens = read[start : start + _POSITIONS_IN_A_CHUNK]
            columns = (self.arrays[name][start : start + len(tokens)].tolist() for name in names)
            yield zip(tokens, *columns, strict=True)


class TeacherRequest(RequestFields):
    """The body of one route."""

    model: str | None = None

    def sequences(self) -> Sequence[list[int] | str]:
        raise NotImplementedError

    def read(self, length: int, temperature: float) -> LogProbs:
        """What to read from a sequence of this length. `temperature` is the teacher's own."""
        raise NotImplementedError

    def reply(self, scored: Sequence[Scored], model: str) -> Iterator[str]:
        """The reply's JSON, in pieces."""
        raise NotImplementedError


def as_sequences(given: str | list[Any]) -> list[Any]:
    """A prompt, or a list of them, as a list."""
    return [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given


def applied_temperature(asked: float | None, default: float) -> float:
    """Clients send 0 to mean that nothing is sampled."""
    return default if asked is None else asked or 1.0


def wants_next_token(max_tokens: int, key: str) -> bool:
    if max_tokens not in (0, 1):
        raise InputError(f"A teacher scores the tokens that it is sent, and does not generate. Set `{key}` to 0 or 1.")
    return max_tokens == 1


def padded_ids(rows: Sequence[Sequence[int]], count: int) -> NDArray[np.int32]:
    """Lists of ids of any lengths as [count, longest]. The gaps hold -1."""
    width = max(map(len, rows), default=0)
    check_value_count(count, width)
    ids = np.full((count, width), -1, np.int32)
    for position, row in enumerate(rows):
        ids[position, : len(row)] = row
    return ids
