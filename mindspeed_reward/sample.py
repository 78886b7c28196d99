"""The input of a scorer: one response and its context."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mindspeed_reward.images import Image
from mindspeed_reward.messages import (
    THINK_OPEN,
    Content,
    Message,
    ToolCall,
    as_turns,
    calls_of,
    text_of,
    text_with_thinking,
)

_ESCAPED_SPACE = re.compile(r"\\[\\nrt]")
_SPACES = {"\\n": "\n", "\\r": "\r", "\\t": "\t"}


@dataclass(frozen=True)
class Sample:
    """One response and its context, whichever form its row had. The texts are None where the row has only tokens."""

    id: Any
    index: int = 0
    group: Any = None
    # Equal for the samples of one group: a digest of `group`, or else of the prompt, the tools and the images.
    group_key: str = ""
    # Text or chat messages. A response may be several turns, with tools' results and the user's turns between them.
    prompt: Content | None = None
    response: Content | None = None
    # In the reward model's vocabulary. A model prefers them to any text, and scores them as they are.
    prompt_ids: Sequence[int] | None = None
    response_ids: Sequence[int] | None = None
    # Prompt and response already under a chat template. A model prefers it to `prompt` and `response`.
    templated: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    # What follows the last assistant turn of a whole conversation. None where prompt and response were given apart.
    after: list[Message] | None = None
    # The JSON schemas of the tools that the policy could call.
    tools: list[dict[str, Any]] | None = None
    # In the order in which they appear.
    images: Sequence[Image] = ()
    # Why the tools or the media are not understood. A scorer that would look at them fails the row with it.
    context_error: str | None = None
    # What the response continues, such as a `<think>` that its chat template wrote. None leaves that to the prompt.
    opening: str | None = None
    # False where the caller has only part of the group.
    group_is_whole: bool = True
    # The other scorers' scores, for a scorer that sets `reads_scores`.
    scores: Mapping[str, float | None] | None = None
    # From a trainer that tells them: its step, whether it is evaluating, and how many tokens the policy wrote.
    trainer_step: int | None = None
    evaluating: bool | None = None
    policy_tokens: int | None = None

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
        return [message for message in self.response_messages if message.get("role") == "assistant"]

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Those of every turn of the response."""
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
        """The last assistant turn with its thinking inline, after any `<think>` that it continues. Checks read this."""
        text = self.response
        if isinstance(text, list):
            turns = self.policy_turns
            if turns and turns[-1].get("reasoning_content"):
                return text_with_thinking(turns[-1])
            text = text_of(turns[-1]) if turns else ""
            if len(turns) > 1:  # the prompt's end opened the first turn, not this one
                return (self.opening or "") + text
        if text is None:
            return None
        return (self._opening_in_prompt(text) if self.opening is None else self.opening) + text

    @property
    def written_text(self) -> str | None:
        """All that the policy wrote, in every turn: reasoning, text and the arguments of its calls."""
        if not isinstance(self.response, list):
            return self.response
        pieces = []
        for turn in self.policy_turns:
            pieces.append(text_with_thinking(turn))
            # Left escaped, a thousand lines of code would be one word.
            pieces += [_ESCAPED_SPACE.sub(_unescaped, call.arguments_text) for call in calls_of(turn)]
        return "\n".join(filter(None, pieces))

    def _opening_in_prompt(self, response: str) -> str:
        prompt = self.prompt or ""
        ending = prompt if isinstance(prompt, str) else text_of(prompt[-1])
        if not ending.rstrip().endswith(THINK_OPEN):
            return ""
        # A user's turn that ends with the tag may only be asking for it.
        asked_for = isinstance(prompt, list) and prompt[-1].get("role") != "assistant"
        return "" if asked_for and response.lstrip().startswith(THINK_OPEN) else ending[ending.rindex(THINK_OPEN) :]


def _unescaped(escape: re.Match[str]) -> str:
    return _SPACES.get(escape[0], escape[0])
