"""What a judge is asked, and where it runs."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, JsonValue, field_validator, model_validator

from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.runtime.http_settings import FREE_KEYS, EndpointSettings, Url, VariableName
from mindspeed_reward.scorers.judge.criteria import Criterion, read_criteria
from mindspeed_reward.scorers.neural.network import NetworkSettings
from mindspeed_reward.scorers.settings import ScorerSettings
from mindspeed_reward.settings import Number

PLACEHOLDER = re.compile(r"\{\{\s*([^\W\d][\w-]*(?:\.[\w-]+)*)\s*\}\}")
# Such as {{ a["b"] }} or {{ a | upper }}, but not JSON or LaTeX in doubled braces.
_NEAR_PLACEHOLDER = re.compile(r"\{\{\s*[^\W\d][\w.-]*(?:\s*[\[(|.]|\s+\w)[^{}:]{0,100}\}\}")
_SERVER_KEYS = ("api_key_env", "verdict_pattern", "max_tokens", "temperature", "extra_body")


class JudgingSettings(NetworkSettings, EndpointSettings):
    """The keys that `judge` and `pairwise` share."""

    free_keys = NetworkSettings.free_keys | FREE_KEYS
    # The placeholders of what is judged.
    responses: ClassVar[tuple[str, ...]] = ("response",)

    # The address of a server with OpenAI's API, such as http://127.0.0.1:8000/v1. Without it, `model` is loaded here.
    base_url: Url | None = None
    # The judge's name on the server, or else its hub name or folder.
    model: str = Field(min_length=1)
    # The environment variable that holds the server's key. By default it is OPENAI_API_KEY, which may be unset.
    api_key_env: VariableName | None = None
    # A system message for the judge.
    system: str | None = None
    # What to judge by. It is placed in our own template.
    rubric: str | None = None
    # The whole message, in place of `rubric`, with {{ prompt }}, {{ response }} and {{ column }}.
    template: str | None = None
    # Whether the verdict is read from the reply's text, or from the probabilities of its first token.
    verdict: Literal["text", "probabilities"] = "text"
    # A regular expression whose one group is the verdict, for a judge that was trained to a format of its own.
    verdict_pattern: str | None = None
    # The words that the judge may answer in place of a scale, each with its score.
    choices: dict[str, Number] | None = None
    # The most tokens in a reply. If you do not set it, a reply that is cut off is asked for with more room.
    max_tokens: int = Field(default=1024, ge=1)
    # The judge's sampling temperature.
    temperature: Number = Field(default=0, ge=0)
    # Fields to add to each request, over our own. A null removes one of ours.
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def verdicts(self) -> Mapping[str, float] | tuple[int, int]:
        """The words that the judge may answer, each with its score, or the ends of its scale."""
        raise NotImplementedError

    def anchored(self, folder: Path) -> dict[str, Any]:
        return {} if self.base_url else super().anchored(folder)

    def identity(self) -> dict[str, Any]:
        return ScorerSettings.identity(self) if self.base_url else super().identity()

    def files(self) -> dict[str, Path]:
        return {} if self.base_url else super().files()

    @model_validator(mode="before")
    @classmethod
    def _read_probabilities_without_a_server(cls, given: Any) -> Any:
        is_local = isinstance(given, Mapping) and given.get("base_url") is None
        return {"verdict": "probabilities", **given} if is_local else given

    @field_validator("choices", mode="before")
    @classmethod
    def _spell_choices(cls, choices: Any) -> Any:
        if not isinstance(choices, dict):
            return choices
        return {str(word) if isinstance(word, int) else word: value for word, value in choices.items()}

    @model_validator(mode="after")
    def _check_back_end(self) -> "JudgingSettings":
        fields = type(self).model_fields
        others = [key for key in EngineSettings.model_fields if key != "model"] if self.base_url else _SERVER_KEYS
        for key in others:
            if getattr(self, key) == fields[key].get_default(call_default_factory=True):
                continue
            if self.base_url:
                raise ValueError(f"`{key}` is for a judge on our own engine, and this one has a `base_url`")
            raise ValueError(f"`{key}` is for a judge on a server, and this one has no `base_url`")
        if self.verdict == "text" and not self.base_url:
            raise ValueError("a judge with no `base_url` writes no text. Use `verdict: probabilities`, or a server")
        return self

    @model_validator(mode="after")
    def _check_question(self) -> "JudgingSettings":
        if self.rubric is not None and self.template is not None:
            raise ValueError("give either `rubric` (what to judge by) or `template` (the whole message)")
        for name in self.responses:
            if self.template is not None and name not in PLACEHOLDER.findall(self.template):
                raise ValueError(f"`template` should hold {{{{ {name} }}}}, with two braces on each side")
        for text in (self.rubric, self.template, self.system):
            self._check_placeholders(text or "")
        return self

    def _check_placeholders(self, text: str) -> None:
        if single := re.search(rf"(?<!\{{)\{{(prompt|{'|'.join(self.responses)})\}}(?!\}})", text):
            raise ValueError(f"write {{{{ {single[1]} }}}} with two braces on each side")
        if unfilled := _NEAR_PLACEHOLDER.search(PLACEHOLDER.sub("", text)):
            raise ValueError(f"{unfilled[0]} cannot be filled: a placeholder is a column's name, or a.b.c inside one")
        if "response" not in self.responses and "response" in PLACEHOLDER.findall(text):
            raise ValueError(f"{{{{ response }}}} cannot be filled here; there are {' and '.join(self.responses)}")

    @model_validator(mode="after")
    def _check_verdicts(self) -> "JudgingSettings":
        if self.choices is not None:
            words = {word.strip().casefold() for word in self.choices} - {""}
            if len(words) < 2 or len(words) != len(self.choices):
                raise ValueError("`choices` should have two or more different words, such as {yes: 1, no: 0}")
        if self.verdict_pattern is not None:
            if self.verdict != "text":
                raise ValueError("`verdict_pattern` reads text, so it cannot go with `verdict: probabilities`")
            try:
                groups = re.compile(self.verdict_pattern).groups
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(f"`verdict_pattern` is not a regular expression: {error}") from None
            if groups != 1:
                raise ValueError(r"`verdict_pattern` needs one group around the verdict, as in \[RESULT\] (\d+)")
        return self


class JudgeSettings(JudgingSettings):
    type: str = "judge"
    # The lowest and the highest rating. By default they are 0 and 10 for text, and 0 and 9 for probabilities.
    scale: tuple[int, int] | None = None
    # A list of criteria, each of which is judged alone, or the name of a column that holds such a list.
    criteria: list[Criterion] | str | None = None

    @property
    def verdicts(self) -> Mapping[str, float] | tuple[int, int]:
        if self.choices or self.scale:
            return self.choices or self.scale or {}
        return {"Yes": 1, "No": 0} if self.criteria else (0, 10 if self.verdict == "text" else 9)

    @field_validator("criteria", mode="before")
    @classmethod
    def _read_criteria(cls, criteria: Any) -> Any:
        if criteria is None or (isinstance(criteria, str) and criteria.strip()):
            return criteria
        return read_criteria(criteria)

    @model_validator(mode="after")
    def _check_scale(self) -> "JudgeSettings":
        if self.scale is None:
            return self
        low, high = self.scale
        if low >= high:
            raise ValueError("`scale` should be [low, high], the lower number first")
        if self.verdict == "probabilities" and (low < 0 or high > 9):
            raise ValueError("with `verdict: probabilities` a verdict is one token, so `scale` must lie within 0 to 9")
        if self.choices is not None:
            raise ValueError("give either `scale` or `choices`")
        return self

    @model_validator(mode="after")
    def _check_criteria(self) -> "JudgeSettings":
        if self.criteria is None:
            return self
        if self.template is not None and "criterion" not in PLACEHOLDER.findall(self.template):
            raise ValueError("with `criteria`, `template` should hold {{ criterion }}, best after the response")
        if not all(0 <= value <= 1 for value in (self.choices or {}).values()):
            raise ValueError("with `criteria`, `choices` say how far a criterion is met, from 0 to 1")
        for criterion in self.criteria if isinstance(self.criteria, list) else ():
            self._check_placeholders(criterion.criterion)
        return self
