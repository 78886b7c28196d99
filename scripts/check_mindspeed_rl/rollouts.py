"""The questions, and the responses that the stand-in policy gives to them. Each response knows if it is right."""

import re
from typing import Any, NamedTuple

SAMPLES = 4
MAX_TOKENS = 64
END = "<|im_end|>"


class Question(NamedTuple):
    """A sum of two numbers."""

    first: int
    second: int

    @classmethod
    def in_prompt(cls, prompt: str) -> "Question":
        [numbers] = re.findall(r"What is (\d+) \+ (\d+)\?", prompt)
        return cls(*map(int, numbers))

    @property
    def text(self) -> str:
        return f"What is {self.first} + {self.second}?"

    @property
    def answer(self) -> int:
        return self.first + self.second

    @property
    def category(self) -> int:
        return self.first % 2

    @property
    def is_too_hard(self) -> bool:
        """Every response is wrong, so DAPO's filter must drop the group."""
        return self.first % 3 == 0


QUESTIONS = [Question(first, 7 * first + 5) for first in range(1, 25)]


class Response(NamedTuple):
    """The policy's text, then a tool's turn and the policy's again if there was a call."""

    stretches: tuple[str, ...]
    is_right: bool

    def tokens(self, tokenizer: Any) -> tuple[list[int], list[float]]:
        """The ids, and a mask that is 1 for the policy's."""
        ids: list[int] = []
        mask: list[float] = []
        for number, text in enumerate(self.stretches):
            ids += tokenizer.encode(text, add_special_tokens=False)
            mask += [float(number % 2 == 0)] * (len(ids) - len(mask))
        return ids, mask


def responses_to(question: Question, with_tools: bool) -> list[Response]:
    """One group. The tokenizer has one token a character."""
    can_solve = not question.is_too_hard
    best = question.answer if can_solve else 0
    solved = f"It is \\boxed{{{best}}}.\nAnswer: {best}{END}"
    wrong = Response((f"It is \\boxed{{1}}.\nAnswer: 1{END}",), False)
    if with_tools:
        call = f'<tool_call>\n{{"name": "code_interpreter", "arguments": {{"code": "solve()"}}}}\n</tool_call>{END}'
        printed = f"\\boxed{{{question.answer}}}"
        tool = f"<|im_start|>user\n<tool_response>\n{printed}\n</tool_response>{END}\n<|im_start|>assistant\n"
        gave_up = Response((call, tool, f"I give up.{END}"), False)
        return [Response((solved,), can_solve), wrong, Response((call, tool, solved), can_solve), gave_up]
    slow = Response((f"Let me add them with care. {solved}",), can_solve)
    cut_off = Response((("I must think about it. " * 3)[:MAX_TOKENS],), False)
    return [Response((solved,), can_solve), wrong, slow, cut_off]
