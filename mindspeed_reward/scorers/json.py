"""The `json` scorer: 1 for a response that is JSON, and valid under the schema if there is one."""

import json
import re
import warnings
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any, TypeAlias

from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from pydantic import Field, field_validator
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from mindspeed_reward.rows.strict_json import load_json
from mindspeed_reward.runtime.pool import ProcessPool, Stopped
from mindspeed_reward.runtime.threads import default_workers
from mindspeed_reward.sample import CUT_OFF_REASON, Sample
from mindspeed_reward.scorers.answers.tags import tagged_answers
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.columns import bad_column, structured
from mindspeed_reward.scorers.stalls import Stalls
from mindspeed_reward.types import Score

_FENCE = re.compile(r"^[ \t]{0,8}```\w{0,10}|```[ \t\r]{0,8}$", re.MULTILINE)
_MOST_WORKERS = 4
_MEMORY_MB = 1024
_SHOWN_CHARACTERS = 200
# Where the request formats of OpenAI, Anthropic and their like keep a schema, and the other keys that they have.
_WRAPPERS = ("json_schema", "schema", "function", "parameters", "input_schema")
_BESIDE_A_SCHEMA = {"name", "title", "description", "strict", "type"}

with warnings.catch_warnings():
    # Pydantic has a deprecated method of this name.
    warnings.filterwarnings("ignore", 'Field name "schema"')

    class JsonSettings(Scorer.Settings):
        type: str = "json"
        # A JSON Schema, or the name of the column that has one. Without it, any JSON scores 1.
        schema: dict[str, Any] | str | None = None  # type: ignore[assignment]
        # The seconds for which validating one response may compute.
        timeout: float = Field(default=5, gt=0)

        @field_validator("schema")
        @classmethod
        def _is_usable(cls, schema: dict[str, Any] | str | None) -> dict[str, Any] | str | None:
            if isinstance(schema, dict):
                _validator(_as_text(schema))
            return schema


class JsonScorer(Scorer):
    """Checks that the final answer is JSON, and validates it in a process that can be stopped."""

    Settings: TypeAlias = JsonSettings
    applies_timeout = True

    def __init__(self, settings: JsonSettings) -> None:
        super().__init__(settings)
        self.required_columns = (settings.schema,) if isinstance(settings.schema, str) else ()
        # A schema's `pattern` can backtrack for ever on a response's text.
        workers = min(default_workers(), _MOST_WORKERS)
        self._pool = ProcessPool("The json scorer", _load_checker, workers, _MEMORY_MB, attempts=2)
        self._stalls = Stalls()

    def score(self, sample: Sample) -> Score | Awaitable[Score]:
        answer, schema = sample.final_answer, self.settings.schema
        if answer is None:
            return NO_TEXT
        if isinstance(schema, str):
            try:
                _validator(schema_text := _as_text(structured(sample.columns.get(schema))))
            except ValueError as error:
                return bad_column(schema, error)
        elif schema is not None:
            schema_text = _as_text(schema)
        try:
            document = _document(answer.text)
        except ValueError as error:
            return _wrong("not_json", str(error), CUT_OFF_REASON if answer.cut_off else None)
        return Score(1.0, reason="The answer is JSON.") if schema is None else self._validate(document, schema_text)

    def take_counts(self) -> Mapping[str, float]:
        return self._stalls.take()

    def close(self) -> None:
        self._pool.close()

    async def _validate(self, document: str, schema: str) -> Score:
        problem = await self._pool.run((document, schema), self.settings.timeout)
        extras = self._stalls.note(problem)
        if isinstance(problem, Stopped):
            return Score(0.0, extras=extras, reason=f"Validating the answer was stopped: {problem.reason}.")
        return _wrong("invalid", problem) if problem else Score(1.0, reason="The answer is valid under the schema.")


def _document(text: str) -> str:
    """The JSON text: all of the answer, or its one fenced block. Raises ValueError."""
    try:
        load_json(text)
    except ValueError:
        tagged, pieces = tagged_answers(text), _FENCE.split(text)
        if len(tagged) > 1 or (not tagged and len(pieces) > 3):
            raise ValueError("it offers more than one answer") from None
        if not tagged and len(pieces) < 3:
            raise
        pieces = _FENCE.split(tagged[0]) if tagged else pieces
        load_json(text := pieces[1] if len(pieces) == 3 else tagged[0])
    return text


def _as_text(schema: Any) -> str:
    try:
        return json.dumps(schema)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"is not a JSON Schema: {error}") from None


@lru_cache(maxsize=256)
def _validator(schema_text: str) -> Any:
    """Raises ValueError, with the end of a sentence about the schema."""
    schema = _unwrapped(json.loads(schema_text))
    if not isinstance(schema, dict):
        raise ValueError("has no JSON Schema. Give one, or leave such rows out with `when`")
    dialect = schema.get("$schema")
    kind = validators.validator_for(schema, Draft202012Validator) if isinstance(dialect, str) else Draft202012Validator
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"is not a JSON Schema: at {error.json_path}, {error.message[:_SHOWN_CHARACTERS]}") from None
    if schema and not schema.keys() & kind.VALIDATORS.keys():  # Anything would be valid under it.
        raise ValueError(f"has no keyword of JSON Schema, only {', '.join(schema)[:_SHOWN_CHARACTERS]}")
    root = specification_with(kind.ID_OF(kind.META_SCHEMA) or "", DRAFT202012).create_resource(schema)
    _check_references(root, Registry().with_resource(root.id() or "", root).crawl().resolver(root.id() or ""))
    exact = {"multipleOf": _multiple_of, "divisibleBy": _multiple_of, "uniqueItems": _unique_items}
    kind = validators.extend(kind, {keyword: check for keyword, check in exact.items() if keyword in kind.VALIDATORS})
    schema.pop("$schema", None)  # A reference back to it would bring back the library's own class.
    return kind(schema, registry=Registry())  # A registry of our own has no way to fetch.


def _unwrapped(schema: Any) -> Any:
    """The schema inside an API's `response_format` or tool definition."""
    while isinstance(schema, dict):
        inner = [key for key, value in schema.items() if value is not None and key not in _BESIDE_A_SCHEMA]
        if len(inner) != 1 or inner[0] not in _WRAPPERS or not isinstance(schema[inner[0]], dict):
            break
        schema = schema[inner[0]]
    return schema


def _multiple_of(validator: Any, step: float, instance: Any, _: Any) -> Iterator[ValidationError]:
    """In decimal, as the numbers were written. In binary, 19.99 is no multiple of 0.01."""
    if validator.is_type(instance, "number") and Fraction(repr(instance)) % Fraction(repr(step)):
        yield ValidationError(f"{instance!r} is not a multiple of {step}")


def _unique_items(validator: Any, is_wanted: bool, instance: Any, _: Any) -> Iterator[ValidationError]:
    """In linear time. The library compares every pair of objects."""
    if is_wanted and validator.is_type(instance, "array") and len(set(map(_hashable, instance))) < len(instance):
        yield ValidationError("its items are not unique")


def _hashable(value: Any) -> Hashable:
    """Equal where JSON Schema calls the values equal: 1 is 1.0, but it is not true."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return ("array", *map(_hashable, value))
    return isinstance(value, bool), value


def _check_references(resource: Any, resolver: Any) -> None:
    """A validator meets a broken `$ref` only where a response leads it there."""
    reference = resource.contents.get("$ref") if isinstance(resource.contents, dict) else None
    if isinstance(reference, str):
        try:
            resolver.lookup(reference)
        except (Unresolvable, ValueError):
            raise ValueError(f"has the $ref {reference[:100]!r}, which is not in it. None is ever fetched") from None
    for inner in resource.subresources():
        _check_references(inner, resolver.in_subresource(inner))


def _load_checker() -> Callable[[tuple[str, str]], str | None]:
    return _first_problem


def _first_problem(request: tuple[str, str]) -> str | None:
    document, schema = request
    try:
        error = next(_validator(schema).iter_errors(load_json(document)), None)
    except (RecursionError, OverflowError, MemoryError):
        return "it is too deep or too large to check"
    return None if error is None else f"at {error.json_path}: {error.message}"


def _wrong(outcome: str, detail: str, reason: str | None = None) -> Score:
    detail = detail[:_SHOWN_CHARACTERS]
    fault = "is not JSON" if outcome == "not_json" else "breaks the schema"
    return Score(0.0, extras={"outcome": outcome, "detail": detail}, reason=reason or f"The answer {fault}: {detail}.")
