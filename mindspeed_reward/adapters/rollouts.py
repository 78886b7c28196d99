"""A rollout that comes as the policy's tokens, as the sample that its messages would be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mindspeed_reward.adapters.translation import sample_for
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.transcripts import Transcripts, tools_in


@dataclass(frozen=True)
class Rollout:
    transcripts: Transcripts
    prompt_ids: Sequence[int]
    response_ids: Sequence[int]
    # The prompt's messages, where the trainer has kept them.
    messages: Any = None
    # 0 at the tokens that the policy did not write.
    mask: Sequence[int] | None = None

    def sample(self, fields: Mapping[str, Any], position: int, renames: Mapping[str, str], **known: Any) -> Sample:
        transcripts = self.transcripts
        text = transcripts.text(self.prompt_ids)
        response, count = transcripts.response(self.response_ids, text, self.mask)
        if self.messages is None:
            prompt, tools = transcripts.prompt(text)
        else:  # a schema that a message quotes is not one of the template's
            prompt, quoted = self.messages, [tool for turn in self.messages for tool in _quoted_tools(turn)]
            tools = [tool for tool in tools_in(text) or () if tool not in quoted]
        if tools:
            fields = {**fields, "tools": tools}
        if prompt is None and transcripts.marks.header and transcripts.marks.header in text:
            known["templated"] = text + transcripts.text(self.response_ids)
        elif prompt is None:
            text = transcripts.tokenizer.decode(self.prompt_ids, skip_special_tokens=True)
        else:
            known["opening"] = transcripts.opening(text)
        return sample_for(prompt or text, response, fields, position, renames, policy_tokens=count, **known)


def _quoted_tools(turn: Mapping[str, Any]) -> list[dict[str, Any]]:
    return (isinstance(content := turn.get("content"), str) and tools_in(content)) or []
