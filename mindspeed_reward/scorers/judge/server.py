"""A judge behind an OpenAI-compatible endpoint."""

import asyncio
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mindspeed_reward.errors import InputError
from mindspeed_reward.runtime.http import CallError, Endpoint, RetryableError, read_secret
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.judge.question import Question
from mindspeed_reward.scorers.judge.replies import ReplyReader
from mindspeed_reward.scorers.judge.settings import JudgingSettings
from mindspeed_reward.scorers.judge.verdicts import Verdicts
from mindspeed_reward.types import Score

logger = logging.getLogger(__name__)

# At temperature 0, asking again would bring the same reply with no verdict.
_TEMPERATURE_AFTER_NO_VERDICT = 0.7
_TOP_LOGPROBS = 20
_MAX_REPLY_MB = 8
_BUDGET_GROWTH, _MOST_GROWTHS = 4, 2
_BUDGET_KEYS = ("max_tokens", "max_completion_tokens")
_FINISHED = ("stop", "eos", "eos_token", "end_turn", "stop_sequence")
_UNSUPPORTED = re.compile(r"unsupported|not support|deprecated|only the default|(?:cannot|may only) be set", re.I)
# OpenAI answers 400, not a cut reply, when a reasoning model spends its whole budget.
_BUDGET_SPENT = re.compile(r"could not finish the message because max_tokens", re.I)


class ServerJudge:
    """A judge that asks a server, and asks again until a reply has a verdict."""

    control_tokens: Sequence[str] = ()

    def __init__(self, settings: JudgingSettings, verdicts: Verdicts) -> None:
        assert settings.base_url is not None
        self._settings = settings
        self._verdicts = verdicts
        self._reader = ReplyReader(verdicts, settings.verdict_pattern)
        key = read_secret(settings.api_key_env, "OPENAI_API_KEY")
        self._endpoint = Endpoint(
            settings.base_url, "/chat/completions", settings, key, settings.timeout, _MAX_REPLY_MB
        )
        # A budget that the user chose is a limit on cost.
        self._may_grow = not {*settings.model_fields_set, *settings.extra_body}.intersection(_BUDGET_KEYS)
        # Our fields that this server has refused, as OpenAI's reasoning models do.
        self._refused: set[str] = set()
        self._told_of_growth = False

    async def ask(self, write: Callable[[], Question], about: Sequence[Sample]) -> Score:
        async with self._endpoint.turn:
            try:
                if any(sample.images for sample in about):  # reading them would hold up the event loop
                    return await self._call(*await asyncio.to_thread(_written, write))
                return await self._call(*_written(write))
            except (CallError, InputError) as error:
                return Score(error=str(error))

    def take_counts(self) -> Mapping[str, float]:
        return self._endpoint.take_counts()

    def sleep(self) -> None:
        """The server's memory is not ours."""

    wake = sleep

    async def close(self) -> None:
        await self._endpoint.close()

    async def _call(self, messages: list[dict[str, Any]], material: str) -> Score:
        request = self._request(messages)
        cuts: list[int | None] = []  # the budgets at which a reply was cut off
        while True:
            by_text = self._settings.verdict == "text"
            read = partial(self._read_text, request, material, cuts) if by_text else self._read_probabilities
            try:
                return await self._endpoint.call(request, read)
            except CallError as error:
                if error.status not in (400, 422):
                    raise
                if by_text and _BUDGET_SPENT.search(str(error)):
                    self._note_cut(request, cuts, "")
                elif cuts and self._may_grow and (key := _budget_key(request)):
                    del request[key]  # the larger budget does not fit the context, so take all that does
                elif cuts:
                    raise CallError(f"the judge's reply was cut off at {_tokens(cuts[-1])}, and then {error}") from None
                elif field := self._refused_field(error, request):
                    self._note_refusal(field)
                    request = self._request(messages)
                else:
                    raise

    def _note_refusal(self, field: str) -> None:
        if field == "temperature" and field not in self._refused:
            logger.warning("The judge's server refuses a temperature, so it samples at its own.")
        self._refused.add(field)

    def _request(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        settings = self._settings
        request: dict[str, Any] = {"model": settings.model, "messages": messages}
        request.update(max_tokens=settings.max_tokens, temperature=settings.temperature)
        if settings.verdict == "probabilities":
            # Some servers report probabilities after the temperature, which at 0 leaves only one candidate.
            request.update(max_tokens=1, temperature=1, logprobs=True, top_logprobs=_TOP_LOGPROBS)
        if "max_tokens" in self._refused or settings.extra_body.get("max_completion_tokens"):
            request["max_completion_tokens"] = request.pop("max_tokens")
        if "temperature" in self._refused:
            del request["temperature"]
        return {key: value for key, value in {**request, **settings.extra_body}.items() if value is not None}

    def _refused_field(self, error: CallError, request: dict[str, Any]) -> str | None:
        if not _UNSUPPORTED.search(str(error)):
            return None
        ours = (field for field in ("max_tokens", "temperature") if field not in self._settings.extra_body)
        return next((field for field in ours if field in request and field in str(error)), None)

    def _read_text(self, request: dict[str, Any], material: str, cuts: list[int | None], answer: Any) -> Score:
        choice, was_cut = self._first_choice(answer)
        if choice.get("finish_reason") is None:
            was_cut = _used_whole_budget(request, answer)
        text = _text_of(choice["message"].get("content"))
        ending = self._endpoint.quote(text, keep_end=True)
        # A reply cut short may end in "Score: 1" where the judge was writing 10.
        if not was_cut and (score := self._reader.read(text, material)) is not None:
            return replace(score, reason=f"The judge wrote: {ending}")
        if request.get("temperature") == 0:
            request["temperature"] = _TEMPERATURE_AFTER_NO_VERDICT
        if was_cut:
            raise RetryableError(self._note_cut(request, cuts, ending))
        cause = "has no `verdict_pattern` with" if self._settings.verdict_pattern else "does not end with"
        raise RetryableError(f"the judge's reply {cause} a verdict of its own: {ending!r}")

    def _note_cut(self, request: dict[str, Any], cuts: list[int | None], ending: str) -> str:
        """Give the next attempt more room, and describe the cut. Raises CallError after too many cuts."""
        key = _budget_key(request)
        cuts.append(request[key] if key else None)
        message = f"the judge's reply was cut off at {_tokens(cuts[-1])}: {ending!r}"
        if len(cuts) > (_MOST_GROWTHS if self._may_grow else 1):
            raise CallError(f"{message}. Raise `max_tokens`, or have it think less")
        if self._may_grow and key:
            request[key] *= _BUDGET_GROWTH
            if not self._told_of_growth:
                self._told_of_growth = True
                logger.warning("A judge's reply was cut off, and is asked for with more room. Set `max_tokens`.")
        return message

    def _read_probabilities(self, answer: Any) -> Score:
        choice, _ = self._first_choice(answer)
        try:
            top = choice["logprobs"]["content"][0]["top_logprobs"]
            likeliest = self._endpoint.quote(top[0]["token"])
            advice = f"the likeliest is {likeliest!r}. It must answer at once, or use `verdict: text`"
            return self._verdicts.from_probabilities(((one["token"], one["logprob"]) for one in top), advice)
        except (LookupError, TypeError, AttributeError):
            raise CallError("the server gave no token probabilities; use `verdict: text` with it") from None

    def _first_choice(self, answer: Any) -> tuple[dict[str, Any], bool]:
        """The reply, and whether it ran out of tokens. One that was stopped in any other way is asked for again."""
        match answer:
            case {"choices": [{"message": dict()} as choice, *_]}:
                reason = str(choice.get("finish_reason") or "stop").lower()
                if reason in (*_FINISHED, "length", "max_tokens"):
                    return choice, reason not in _FINISHED
                # vLLM and SGLang abort their requests to stop, or to load new weights.
                message = f"the judge's reply did not finish: its finish_reason is {self._endpoint.quote(reason)!r}"
                raise RetryableError(message, passing=reason == "abort")
        raise RetryableError(f"the answer is not a chat completion: {self._endpoint.quote(str(answer))}")


def _budget_key(request: Mapping[str, Any]) -> str | None:
    return next((key for key in _BUDGET_KEYS if key in request), None)


def _tokens(budget: int | None) -> str:
    return f"{budget} tokens" if budget else "its limit"


def _used_whole_budget(request: Mapping[str, Any], answer: Any) -> bool:
    """The only sign of a cut from a server that gives no `finish_reason`."""
    match answer:
        case {"usage": {"completion_tokens": int(used)}} if key := _budget_key(request):
            return used >= request[key]
    return False


def _written(write: Callable[[], Question]) -> tuple[list[dict[str, Any]], str]:
    question = write()
    images = [{"type": "image_url", "image_url": {"url": image.as_url()}} for image in question.images]
    content = [*images, {"type": "text", "text": question.text}] if images else question.text
    system = [{"role": "system", "content": question.system}] if question.system else []
    return [*system, {"role": "user", "content": content}], question.material


def _text_of(content: Any) -> str:
    """A reply's text, without the parts that hold thinking."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    parts = ({"text": part} if isinstance(part, str) else part for part in content if isinstance(part, str | dict))
    return "".join(_text_of(part.get("text")) for part in parts if part.get("type", "text") in ("text", "output_text"))
