"""The verifiers that MindSpeed-RL's `verifier_function` names, with the values that its recipes expect."""

import difflib
import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.pipeline.config import PipelineConfig, load_config
from mindspeed_reward.rows.columns import MISSING, find_column
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.answers.boxes import last_boxes
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.math.scorer import MathScorer, MathSettings
from mindspeed_reward.types import Score

logger = logging.getLogger(__name__)

GOLD_COLUMN = "labels"
# In verifier_function, this name stands for the whole reward of the config at MINDSPEED_REWARD_CONFIG.
PIPELINE = "pipeline"

_MATH_SETTINGS = MathSettings.model_validate({"answer": GOLD_COLUMN, "require_box": True})
_HOW_TO_GIVE_GOLD = f"Give every prompt a label, and list `{GOLD_COLUMN}` in `dataset_additional_keys`."
# Their verifiers look for these very words, whatever the policy's family.
_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_BOX = "\\boxed{"
_TURN_ENDS = re.compile(r"</s>|<\|im_end\|>|<\|endoftext\|>")
_STEP_MARKERS = re.compile(r"\A\d+\.|Step \d+:|\n[-*]|(?:First|Second|Next|Finally),")
_ANSWER_LINE = re.compile(r"answer\s*:\s*(.+)", re.IGNORECASE)

# DAPO compares answers as Minerva does (Lewkowycz et al., 2022). Order matters in both tables.
_REWRITTEN = {"an ": "", "a ": "", ".$": "$", "\\$": "", "\\ ": "", " ": "", "mbox": "text"}
_REWRITTEN |= {",\\text{and}": ",", "\\text{and}": ",", "\\text{m}": "\\text{}"}
_DROPPED = (
    r"square ways integers dollars mph inches hours km units \ldots sue points feet minutes digits cents degrees cm gm "
    r"pounds meters meals edges students childrentickets multiples \text{s} \text{.} \text{}^2 \text{}^3 \text{} "
    r'\mathrm{th} ^\circ ^{\circ} \; ,\! {,} " \dots'
)


class _NoGold(Exception):
    """The row has no label."""


@dataclass(frozen=True)
class _GradedResponse:
    """A row as a verifier reads it."""

    sample: Sample
    # The response, after the `<think>` that its prompt may end with.
    text: str
    # The math scorer's verdict on its box, where a verifier needs one.
    math: Score

    @property
    def right(self) -> bool:
        return self.math.value == 1

    @property
    def gold(self) -> str:
        gold = find_column(self.sample, GOLD_COLUMN)
        if gold is MISSING or gold is None or not str(gold).strip():
            raise _NoGold
        return str(gold)


def _boxed_accuracy(row: _GradedResponse) -> float:
    return float(row.right)


def _laid_out_accuracy(row: _GradedResponse) -> float:
    position = 0
    for part in ("<think>", "</think>", "<answer>", _BOX, "}"):
        position = row.text.find(part, position)
        if position < 0:
            return 0.0
    return float(row.right and row.text.startswith("<think>") and row.text.endswith("</answer>"))


def _graded_accuracy(row: _GradedResponse) -> float:
    # A time-out is a wrong answer, so that stalling the checker never pays.
    return 1.0 if row.right else -1.0 if row.math.extras.get("outcome") == "no_answer" else -0.5


def _dapo_accuracy(row: _GradedResponse) -> float:
    gold = _normalised(row.gold)
    answers = _ANSWER_LINE.findall(row.text[-300:])
    return 1.0 if answers and _normalised(answers[-1]) == gold else -1.0


def _retool(row: _GradedResponse) -> float:
    gold = row.gold
    _, box, rest = row.text[-100:].rpartition(_BOX)
    if box and rest.startswith(gold + "}") and gold.count("{") == gold.count("}"):
        return 1.0
    calls = find_column(row.sample, "tool_call_num")
    return -1.0 if calls is MISSING or calls is None else min(0.0, -1 + 0.1 * float(calls))


def _format(row: _GradedResponse) -> float:
    answer = re.search(r"</think>\s*<answer>", row.text)
    rest = row.text[answer.end() :] + "\n" if answer else ""
    return float(row.text.startswith("<think>") and "</answer>\n" in rest)


def _strict_format(row: _GradedResponse) -> float:
    text = row.text
    # A box counts if a brace closes on its own line.
    boxes = [line for line in text.split("\n") for part in line.split("}")[:-1] if _BOX in part]
    if len(boxes) != 1 or any(text.count(tag) != 1 for tag in _TAGS):
        return -0.5
    box = text.index(boxes[0]) + boxes[0].index(_BOX)
    in_order = text.index("</think>") < text.index("<answer>") < box
    return 1.0 if in_order and text.startswith("<think>") and text.endswith("</answer>") else -0.5


def _thought_then_box(row: _GradedResponse) -> float:
    _, _, after_thought = row.text.partition("</think>")
    _, _, in_box = after_thought.partition(_BOX)
    return float(row.text.startswith("<think>") and "}" in in_box)


def _steps(row: _GradedResponse) -> float:
    return min(1.0, len(_STEP_MARKERS.findall(row.sample.response_text or "")) / 3)


def _normalised(answer: str) -> str:
    answer = answer.rpartition("=")[2]
    for old, new in (*_REWRITTEN.items(), *((word, "") for word in _DROPPED.split())):
        answer = answer.replace(old, new)
    if answer.count("$") >= 2:
        answer = answer.split("$")[1]
    for command in ("text", "textbf", "overline"):
        answer = re.sub(rf"\\{command}\{{([^}}]*)\}}", r"\1", answer)
    answer = re.sub(r"\\boxed\{(.*)\}", r"\1", answer)
    answer = re.sub(r"frac([^{])(.)", r"frac{\1}{\2}", answer)
    answer = re.sub(r"sqrt([^{])", r"sqrt{\1}", answer).replace("$", "")
    digits = answer.replace(",", "")
    return digits if digits.isdigit() else answer.strip()


_VERIFIERS: dict[str, Callable[[_GradedResponse], float]] = {
    "acc": _graded_accuracy,
    "acc_for_dapo": _dapo_accuracy,
    "acc_for_ppo": _boxed_accuracy,
    "base_acc": _laid_out_accuracy,
    "format": _format,
    "math_17k_acc": _boxed_accuracy,
    "math_verify_reward": _laid_out_accuracy,
    "retool_reward": _retool,
    "step": _steps,
    "strict_format": _strict_format,
}
# Under is_multimodal, MindSpeed-RL has one fixed reward. It logs the first part under a name that means more elsewhere.
_MULTIMODAL_VERIFIERS = {"acc_for_dapo": _boxed_accuracy, "boxed_format": _thought_then_box}
_MULTIMODAL_WEIGHTS = {"acc_for_dapo": 0.9, "boxed_format": 0.1}
_NEED_MATH = (_graded_accuracy, _boxed_accuracy, _laid_out_accuracy)


class Verifier(Scorer):
    """One of MindSpeed-RL's verifiers, as a scorer."""

    class Settings(Scorer.Settings):
        # Its name in verifier_function.
        name: str
        # Whether the job has is_multimodal.
        multimodal: bool = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._verify = _verifiers(settings.multimodal)[settings.name]
        self._math = MathScorer(_MATH_SETTINGS) if self._verify in _NEED_MATH else None
        self._unreadable: set[str] = set()

    def score(self, sample: Sample) -> Score | Awaitable[Score]:
        if sample.response_text is None:
            return NO_TEXT
        if self._math is None:
            return self._grade(sample, Score())
        # A base model may run on into another turn, whose box is not its answer.
        verdict = self._math.score(replace(sample, response=_TURN_ENDS.split(sample.response_text, 1)[0]))
        return self._grade(sample, verdict) if isinstance(verdict, Score) else self._grade_later(sample, verdict)

    def take_counts(self) -> Mapping[str, float]:
        return self._math.take_counts() if self._math else {}

    def close(self) -> None:
        if self._math:
            self._math.close()

    async def _grade_later(self, sample: Sample, verdict: Awaitable[Score]) -> Score:
        return self._grade(sample, await verdict)

    def _grade(self, sample: Sample, verdict: Score) -> Score:
        gold = find_column(sample, GOLD_COLUMN) if verdict.error is not None else None
        if isinstance(gold, str) and gold.strip():
            # A failed row would end the training run, and MindSpeed-RL's own verifiers go on.
            if gold not in self._unreadable:
                self._unreadable.add(gold)
                logger.warning("The label %r cannot be read, so only a box that repeats it is right.", gold[:80])
            verdict = Score(0.0, extras={} if _has_box(sample) else {"outcome": "no_answer"})
        elif verdict.error is not None:
            return Score(error=f"{verdict.error}. {_HOW_TO_GIVE_GOLD}")
        try:
            return Score(self._verify(_GradedResponse(sample, sample.last_turn or "", verdict)))
        except _NoGold:
            return Score(error=f"the row has no gold answer. {_HOW_TO_GIVE_GOLD}")


def _has_box(sample: Sample) -> bool:
    answer = sample.final_answer
    boxes = None if answer is None or answer.cut_off else last_boxes(answer.text)
    return bool(boxes and boxes.contents)


def verifier_weights(rl_config: Any) -> dict[str, float]:
    """The job's verifiers, each with its weight."""
    names = list(getattr(rl_config, "verifier_function", None) or ())
    if getattr(rl_config, "is_multimodal", False) and PIPELINE not in names:
        logger.info("As in MindSpeed-RL, a multimodal job's reward is 0.9 for a right box and 0.1 for its format.")
        return dict(_MULTIMODAL_WEIGHTS)
    weights = list(getattr(rl_config, "verifier_weight", None) or [1.0] * len(names))
    if not names or len(names) != len(weights):
        raise ConfigError(f"Give verifier_function at least one name, and each a verifier_weight: {names}, {weights}.")
    totals = dict.fromkeys(names, 0.0)
    for name, weight in zip(names, weights, strict=True):
        totals[name] += float(weight)
    return totals


def verifier_config(
    weights: Mapping[str, float], reward_config: PipelineConfig | None = None, multimodal: bool = False
) -> PipelineConfig | None:
    """A config whose reward is these verifiers' weighted sum. None if every name is a scorer of the reward config."""
    known = [*_verifiers(multimodal), PIPELINE]
    scorers = {}
    for name, weight in weights.items():
        # MindSpeed-RL lets DAPO filter only by a name in verifier_function, so a scorer's name may stand there.
        if reward_config is not None and name in reward_config.scorers:
            if weight:
                raise ConfigError(
                    f"{name!r} in verifier_function is a scorer of the reward config, which already weights it. "
                    "Give it a verifier_weight of 0, or rename the scorer."
                )
        elif name in known:
            scorers[name] = {"type": Verifier, "name": name, "multimodal": bool(multimodal), "weight": weight}
        else:
            nearest = difflib.get_close_matches(str(name), known, 1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise ConfigError(
                f"`verifier_function` has the unknown name {name!r}.{hint} The names are: {', '.join(known)}."
            )
    return load_config({"scorers": scorers}) if scorers else None


def _verifiers(multimodal: bool) -> Mapping[str, Callable[[_GradedResponse], float]]:
    return _VERIFIERS | _MULTIMODAL_VERIFIERS if multimodal else _VERIFIERS
