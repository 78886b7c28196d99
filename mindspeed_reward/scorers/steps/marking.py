"""From a sample to the tokens of its marked steps, and the position at which each step is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from typing import Any, cast

import numpy as np

from mindspeed_reward.messages import Message, has_media, text_with_thinking
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.encoding import Encoded, Encoder, EncodingError, or_error
from mindspeed_reward.tokens.long_texts import count_tokens, in_batches
from mindspeed_reward.tokens.templating import transcript


@dataclass(frozen=True)
class _MarkedSteps:
    text: str  # it ends with the last marker
    ends: list[int]  # of each step's marker


class StepEncoder:
    """Markers are found by their place, so one that the policy or the prompt wrote is never read as a step."""

    def __init__(self, encoder: Encoder, tokenizer: Any, split: str, marker: str, as_chat: bool) -> None:
        self._encoder, self._tokenizer = encoder, tokenizer
        self._split, self._marker, self._as_chat = split, marker, as_chat
        self._marker_ids = tokenizer.encode(marker, add_special_tokens=False)

    def encode(self, samples: Sequence[Sample]) -> list[Encoded | EncodingError]:
        return [or_error(self._encode, sample) for sample in samples]

    def _encode(self, sample: Sample) -> Encoded:
        if sample.response is None:
            raise EncodingError("the row has only tokens, and steps are found in text; give it a `response`")
        if sample.context_error:
            raise EncodingError(sample.context_error)
        if sample.images or any(map(has_media, sample.prompt_messages + sample.response_messages)):
            raise EncodingError("this row has an image or other media, and this scorer reads only text")
        if sample.templated is not None and not (
            isinstance(sample.prompt, str) and sample.prompt and sample.templated.startswith(sample.prompt)
        ):
            raise EncodingError("the templated text does not show where the response begins; give the prompt too")
        marked = self._in_chat(sample) if self._as_chat else self._after_prompt(sample)
        cut = self._encoder.start_of_what_fits(marked.text)
        text, ends = marked.text[cut:], [end - cut for end in marked.ends if end - len(self._marker) >= cut]
        if self._as_chat:
            ids, positions = self._tokenize_whole(text, ends)
        else:
            ids, positions = self._tokenize_apart(text, ends, max(0, len(transcript(sample.prompt_messages)) - cut))
        row = self._encoder.checked(np.array(ids), len(ids))
        kept = [position - row.dropped for position in positions if position >= row.dropped]
        dropped = row.dropped + (count_tokens(self._tokenizer, marked.text[:cut]) if cut else 0)
        return replace(row, positions=kept, dropped=dropped)

    def _steps(self, turn: Message) -> list[str]:
        """Each with its marker. An empty response is one empty step."""
        steps = [step for step in text_with_thinking(turn).split(self._split) if step.strip()]
        return [step + self._marker for step in steps or [""]]

    def _after_prompt(self, sample: Sample) -> _MarkedSteps:
        turns = sample.response_messages
        if len(turns) != 1 or sample.tool_calls or sample.tools:
            raise EncodingError("this model reads a prompt and one plain response, with no tools or further turns")
        prompt, steps = transcript(sample.prompt_messages), self._steps(turns[0])
        return _MarkedSteps(prompt + "".join(steps), [len(prompt) + end for end in accumulate(map(len, steps))])

    def _in_chat(self, sample: Sample) -> _MarkedSteps:
        turns, steps_by_turn = [], []
        for turn in sample.response_messages:
            if turn.get("role") == "assistant" and (text_with_thinking(turn).strip() or len(sample.policy_turns) == 1):
                steps_by_turn.append(self._steps(turn))
                kept = {key: value for key, value in turn.items() if key != "reasoning_content"}
                turn = cast(Message, kept | {"content": "".join(steps_by_turn[-1])})
            turns.append(turn)
        if not steps_by_turn:
            raise EncodingError("the response has no text, and so no steps")
        if sample.templated is None:
            text = self._encoder.template.render(sample.prompt_messages + turns, sample.tools)
        else:
            text = self._encoder.with_one_bos(transcript(sample.prompt_messages)) + "".join(chain(*steps_by_turn))
        ends: list[int] = []
        limit = len(text)
        for steps in reversed(steps_by_turn):
            written = "".join(steps)
            # Templates may trim a turn's start.
            if (limit := text.rfind(written.lstrip(), 0, limit)) < 0:
                raise EncodingError(
                    "the chat template drops or changes part of the response, so its steps cannot all be read; "
                    "if that is its thinking, set strip_think"
                )
            start = limit + len(written.lstrip()) - len(written)
            ends[:0] = [start + end for end in accumulate(map(len, steps))]
        return _MarkedSteps(text[: ends[-1]], ends)

    def _tokenize_whole(self, text: str, ends: list[int]) -> tuple[list[int], list[int]]:
        found = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        offsets = np.array(found["offset_mapping"])
        positions = np.searchsorted(offsets[:, 0], ends) - 1
        if (offsets[positions, 1] != ends).any():
            raise EncodingError(f"the marker {self._marker!r} runs into the next step's token; choose a special token")
        return found["input_ids"], positions.tolist()

    def _tokenize_apart(self, text: str, ends: list[int], prompt_end: int) -> tuple[list[int], list[int]]:
        """As TRL's trainer does: the prompt, each step and the marker are tokenized alone."""
        steps = (text[start : end - len(self._marker)] for start, end in pairwise([prompt_end, *ends]))
        prompt, *others = chain.from_iterable(
            self._tokenizer(batch, add_special_tokens=False, verbose=False)["input_ids"]
            for batch in in_batches(chain([text[:prompt_end]], steps))
        )
        bos = self._tokenizer.bos_token_id
        ids = list(prompt) if bos is None or prompt[:1] == [bos] else [bos, *prompt]
        positions = []
        for step in others:
            ids += step + self._marker_ids
            positions.append(len(ids) - 1)
        return ids, positions
