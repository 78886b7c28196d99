"""The input of a scorer: one response and its context."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

from mindspeed_reward.images import Image
from mindspeed_reward.messages import (
    Content,
    Message,
    RawTurn,
    ToolCall,
    as_turns,
    calls_of,
    text_of,
    text_with_thinking,
    without_end_tokens,
)
from mindspeed_reward.rollout import Rollout
from mindspeed_reward.thinking import THINK_OPEN, find_thoughts

_ESCAPED_SPACE = re.compile(r"\\[\\nrt]")
_SPACES = {"\\n": "\n", "\\r": "\r", "\\t": "\t"}


class FinalAnswer(NamedTuple):
    """What a turn says after its thinking."""

    # Without surrounding space or the tokens that end a turn. It is empty if `cut_off`.
    text: str
    # The turn ended while it was thinking, so it has no answer. Every check gives it 0.
    cut_off: bool = False


CUT_OFF_REASON = "The response ends while it is still thinking, so it has no final answer."


@dataclass(frozen=True)
class Sample:
    """One response and its context, whichever form its row had. The texts are None where the row has only tokens."""

    id: Any
    index: int = 0
    _: KW_ONLY
    group: Any = None
    # Equal for the samples of one group: a digest of `group`, or else of the prompt, the tools and the images.
    group_key: str = ""
    # False where the caller has only part of the group.
    group_is_whole: bool = True
    # Text or chat messages. A response may be several turns, with tools' results and the user's turns between them.
    prompt: Content | None = None
    response: Content | None = None
    # What follows the last assistant turn of a whole conversation. None where prompt and response were given apart.
    after: list[Message] | None = None
    # The `<think>` that the chat template wrote for the policy, or "" if it wrote none. None leaves it to the prompt.
    opening: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    # The JSON schemas of the tools that the policy could call.
    tools: list[dict[str, Any]] | None = None
    # In the order in which they appear.
    images: Sequence[Image] = ()
    # Why the tools or the media are not understood. A scorer that would look at them fails the row with it.
    context_error: str | None = None
    # The policy's own tokens, exactly as it wrote them. A teacher scores these.
    rollout: Rollout | None = None
    # Tokens in the reward model's vocabulary. A model prefers them to any text, and scores them as they are.
    prompt_ids: Sequence[int] | None = None
    response_ids: Sequence[int] | None = None
    # Prompt and response already under a chat template. A model prefers it to `prompt` and `response`.
    templated: str | None = None
    # Why the policy stopped. "length" marks a rollout that was cut off.
    finish_reason: str | None = None
    # How many tokens the policy wrote, where that is known.
    policy_tokens: int | None = None
    # From a trainer that tells them: its step, and whether it is evaluating.
    trainer_step: int | None = None
    evaluating: bool | None = None
    # The other scorers' scores, for a scorer that sets `reads_scores`.
    scores: Mapping[str, float | None] | None = None

    @property
    def prompt_messages(self) -> list[Message]:
        return as_turns(self.prompt, "user")

    @property
    def response_messages(self) -> list[Message]:
        return as_turns(self.response, "assistant")

    @property
    def messages(self) -> list[Message]:
        """The whole conversation."""
        return [*self.prompt_messages, *self.response_messages, *(self.after or ())]

    @property
    def policy_turns(self) -> list[Message]:
        """The response's assistant turns."""
        return [message for message in self.response_messages if message.get("role") == "assistant"]

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls of every turn of the response."""
        return [call for turn in self.policy_turns for call in calls_of(turn)]

    @property
    def response_text(self) -> str | None:
        """The content of the last assistant turn."""
        if not isinstance(self.response, list):
            return self.response
        turns = self.policy_turns
        return text_of(turns[-1]) if turns else ""

    @property
    def last_turn(self) -> str | None:
        """The last assistant turn with its thinking inline, after any `<think>` that it continues."""
        if self.response is None:
            return None
        if isinstance(self.response, RawTurn):
            return (self.opening or "") + self.response
        turns = self.policy_turns
        return self.opening_of(len(turns) - 1) + text_with_thinking(turns[-1]) if turns else ""

    @property
    def final_answer(self) -> FinalAnswer | None:
        """What the last assistant turn says after its thinking. Checks read this. None where the row has no text."""
        if self.response is None:
            return None
        turns = self.policy_turns
        return self.answer_of(len(turns) - 1) if turns else FinalAnswer("")

    @property
    def written_text(self) -> str | None:
        """All that the policy wrote, in every turn: reasoning, text and the arguments of its calls."""
        if not isinstance(self.response, list | RawTurn):
            return self.response
        pieces = []
        for turn in self.policy_turns:
            pieces.append(text_with_thinking(turn))
            # Left escaped, a thousand lines of code would be one word.
            pieces += [_ESCAPED_SPACE.sub(_unescaped, call.arguments_text) for call in calls_of(turn)]
        return "\n".join(filter(None, pieces))

    def answer_of(self, number: int) -> FinalAnswer:
        """What one of `policy_turns` says after its thinking."""
        turn = self.policy_turns[number]
        text = text_of(turn)
        thoughts = find_thoughts(text, self.starts_thinking(number))
        if thoughts and not thoughts[-1].is_closed:
            return FinalAnswer("", cut_off=True)
        answer = without_end_tokens(text[thoughts[-1].end :] if thoughts else text)
        has_thought = bool(thoughts or turn.get("reasoning_content"))
        return FinalAnswer(answer, cut_off=has_thought and not answer and not turn.get("tool_calls"))

    def starts_thinking(self, number: int) -> bool | None:
        """Whether the content of one of `policy_turns` begins inside its thinking. None if only its tags can tell."""
        if self.policy_turns[number].get("reasoning_content"):
            return False
        return True if self.opening_of(number) else None

    def opening_of(self, number: int) -> str:
        """The `<think>` that one of `policy_turns` continues, or nothing."""
        turn = self.policy_turns[number]
        # A parser that took out the thinking or the calls has seen the thinking end.
        if turn.get("reasoning_content") or turn.get("tool_calls") or isinstance(self.response, RawTurn):
            return ""
        if self.opening is not None:
            return self.opening
        return _opening_in_prompt(self.prompt, text_of(turn)) if number == 0 else ""

    def after_each_turn(self) -> list["Sample"]:
        """The episode as it stood after each of the policy's turns. The last is the sample itself."""
        messages, rollout = self.response_messages, self.rollout
        ends = [place + 1 for place, message in enumerate(messages) if message.get("role") == "assistant"]
        token_ends = rollout.ends_of_turns() if rollout else []
        count = len(token_ends if self.response is None else ends)
        earlier = []
        for turn in range(count - 1):
            # Tokens that cannot be matched with the turns are left out, so that no scorer reads past this turn.
            tokens = rollout.through_turn(turn) if rollout and len(token_ends) == count else None
            keeps_ids = tokens is not None and self.response_ids is not None
            earlier.append(
                replace(
                    self,
                    response=None if self.response is None else messages[: ends[turn]],
                    after=None if self.after is None else [],
                    rollout=tokens,
                    prompt_ids=self.prompt_ids if keeps_ids else None,
                    response_ids=tokens.response_ids if tokens and keeps_ids else None,
                    templated=None,
                    finish_reason=None,
                    policy_tokens=tokens.policy_tokens if tokens else None,
                )
            )
        return [*earlier, self]


def _opening_in_prompt(prompt: Content | None, response: str) -> str:
    ending = text_of(prompt[-1]) if prompt and isinstance(prompt, list) else prompt or ""
    if not isinstance(ending, str) or not ending.rstrip().endswith(THINK_OPEN):
        return ""
    # A user's turn that ends with the tag may only be asking for it.
    asked_for = isinstance(prompt, list) and prompt[-1].get("role") != "assistant"
    return "" if asked_for and response.lstrip().startswith(THINK_OPEN) else ending[ending.rindex(THINK_OPEN) :]


def _unescaped(escape: re.Match[str]) -> str:
    return _SPACES.get(escape[0], escape[0])
