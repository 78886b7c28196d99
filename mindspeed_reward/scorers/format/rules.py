"""The layouts that a response can be held to. Each takes linear time, where the usual regular expression does not."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

from mindspeed_reward.messages import text_of, without_end_tokens
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.answers.boxes import last_boxes
from mindspeed_reward.thinking import THINK_CLOSE, THINK_OPEN

_ANSWER_OPEN, _ANSWER_CLOSE = "<answer>", "</answer>"


def think_answer_fault(sample: Sample) -> str | None:
    """Each of these functions says what is wrong with the layout. None means that nothing is."""
    text = without_end_tokens(sample.last_turn or "")
    if fault := think_fault(sample) or _not_once(text, _ANSWER_OPEN, _ANSWER_CLOSE):
        return fault
    if not text.partition(THINK_CLOSE)[2].lstrip().startswith(_ANSWER_OPEN):
        return f"The thinking is not followed by {_ANSWER_OPEN}."
    return None if text.endswith(_ANSWER_CLOSE) else f"The response does not end with {_ANSWER_CLOSE}."


def think_fault(sample: Sample) -> str | None:
    text = without_end_tokens(sample.last_turn or "")
    if not text.startswith(THINK_OPEN):
        return "The response does not begin with its thinking."
    if fault := _not_once(text, THINK_OPEN, THINK_CLOSE):
        return fault
    # A parser has taken out the calls that followed the thinking.
    is_empty = text.endswith(THINK_CLOSE) and not sample.policy_turns[-1].get("tool_calls")
    return "Nothing follows the thinking." if is_empty else None


def boxed_fault(sample: Sample) -> str | None:
    boxes = last_boxes(sample.final_answer.text) if sample.final_answer else None
    return None if boxes is not None and boxes.contents else "The final answer has no whole \\boxed{} with text in it."


def _not_once(text: str, *tags: str) -> str | None:
    for tag in tags:
        if text.count(tag) != 1:
            return f"The response has {tag} {text.count(tag)} times, where it should have it once."
    return None


def spellings(sample: Sample) -> list[str]:
    """The texts that the last turn may have been. A parser that takes out thinking loses the space around its tags."""
    text = sample.last_turn or ""
    turn = sample.policy_turns[-1] if isinstance(sample.response, list) and sample.policy_turns else None
    if turn is None or not turn.get("reasoning_content") or THINK_CLOSE not in text:
        return list(dict.fromkeys([text, without_end_tokens(text)]))
    thought, answer = turn["reasoning_content"].strip(), text_of(turn).lstrip()
    insides = [f"\n{thought}\n", thought, f"\n{thought}", f"{thought}\n", f" {thought} "]
    gaps = ("\n\n", "\n", "", " ")
    return [text, *(THINK_OPEN + inside + THINK_CLOSE + gap + answer for inside, gap in product(insides, gaps))]


def load_pattern(pattern: str) -> Callable[[Sequence[str]], bool]:
    """For a pool's process, as a user's expression can backtrack for ever."""
    return partial(_found, re.compile(pattern, re.DOTALL))


def _found(pattern: re.Pattern[str], texts: Sequence[str]) -> bool:
    return any(map(pattern.search, texts))
