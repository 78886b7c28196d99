"""From samples to the tokens that a model's card would feed it."""

import logging
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from mindspeed_reward.errors import InputError
from mindspeed_reward.messages import Message, has_media
from mindspeed_reward.rows.media import with_images
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens import loading
from mindspeed_reward.tokens.ids import ProcessedImage, Tokens, common_length
from mindspeed_reward.tokens.long_texts import count_tokens, in_batches, start_of_ending
from mindspeed_reward.tokens.templating import ChatTemplate, transcript
from mindspeed_reward.tokens.turn_cuts import TurnCuts
from mindspeed_reward.tokens.turn_ends import ForeignTemplateError, TurnEnd, TurnEnds

if TYPE_CHECKING:
    from mindspeed_reward.tokens.image_inputs import ImageProcessor, Prepared

logger = logging.getLogger(__name__)

T = TypeVar("T")


class EncodingError(Exception):
    """Why one row cannot become tokens."""


@dataclass(frozen=True)
class Encoded:
    tokens: Tokens
    # Where the response begins; the sequence's length if nobody asked.
    response_start: int
    # How many tokens were cut to fit the model.
    dropped: int = 0
    # How many characters of the response's thinking the chat template left out.
    unseen: int = 0
    # Where it is read, if not at its last token.
    positions: Sequence[int] | None = None
    images: Sequence[ProcessedImage] = ()
    # The leading tokens that its group shares, if others of the group came with it.
    reusable: int | None = None


@dataclass(frozen=True)
class _Text:
    whole: str
    # What precedes the response in `whole`, where that is wanted.
    context: str | None
    add_special_tokens: bool
    # About how many tokens were cut from its start, before it was tokenized.
    dropped: int = 0
    unseen: int = 0


# Text that is still to be tokenized, or ids with their response's start.
_Draft = _Text | tuple[NDArray[Any], int]


load_tokenizer = loading.model_tokenizer


class Encoder:
    """Turns samples into one model's tokens.

    Call it from one thread at a time. With no tokenizer, only rows of token ids can be encoded.
    """

    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int,
        max_length: int,
        *,
        truncate: bool,
        may_truncate: bool = True,
        find_responses: bool = False,
        asks: bool = False,
        turn_end: TurnEnd = "template",
        template_variables: Mapping[str, Any] | None = None,
        processor: "ImageProcessor | None" = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._vocab_size = vocab_size
        self.max_length = max_length
        self._truncate = truncate
        advice = "; set overlong to truncate to score the ending" if may_truncate else ""
        self._too_long = f"longer than the limit of {max_length}{advice}"
        self._find_responses = find_responses
        # Each sample is a prompt, which the model is about to answer.
        self._asks = asks
        self._processor = processor
        self._has_template = bool(getattr(processor or tokenizer, "chat_template", None))
        self.template = ChatTemplate(processor or tokenizer, template_variables)
        self._ends = TurnEnds(tokenizer, self._render_ending, turn_end)
        self._cuts = TurnCuts(tokenizer)
        self._told_of_no_template = False
        # An encoder such as DeBERTa: it reads [CLS] prompt [SEP] response [SEP], and scores the first token.
        self.reads_pairs = not self._has_template and all(
            getattr(tokenizer, name, None) for name in ("cls_token", "sep_token")
        )

    def encode(self, samples: Sequence[Sample]) -> list[Encoded | EncodingError]:
        pictures = [or_error(self._pictures, sample) for sample in samples]
        drafts = [
            own if isinstance(own, EncodingError) else or_error(self._shortened_draft, sample, own)
            for sample, own in zip(samples, pictures, strict=True)
        ]
        texts = [draft for draft in drafts if isinstance(draft, _Text)]
        try:
            known = {special: self._tokenize(texts, special) for special in (False, True)}
        except Exception:  # each row is then tokenized alone, so that only the bad one fails
            known = None
        rows = [d if isinstance(d, EncodingError) else or_error(self._finish, d, known) for d in drafts]
        return [
            replace(row, images=[picture.image for picture in own])
            if isinstance(row, Encoded) and isinstance(own, list) and own
            else row
            for row, own in zip(rows, pictures, strict=True)
        ]

    def _render_ending(self, turns: list[Message], generation_prompt: bool) -> str:
        if generation_prompt:
            return self.template.render(turns, generation_prompt=True)
        return self.template.render_whole(turns[:-1], turns[-1:]).text

    def _pictures(self, sample: Sample) -> "list[Prepared]":
        if not sample.images:
            return []
        if self._processor is None or self._asks:
            raise EncodingError("this row has an image, and this model reads only text")
        return [self._processor.prepare(image) for image in sample.images]

    def _finish(self, draft: _Draft, known: dict[bool, dict[str, Tokens]] | None) -> Encoded:
        if not isinstance(draft, _Text):
            return self.checked(*draft)
        special = draft.add_special_tokens
        tokens_of = known[special] if known else self._tokenize([draft], special)
        ids = tokens_of[draft.whole]
        start = len(ids) if draft.context is None else common_length(ids, tokens_of[draft.context])
        encoded = self.checked(ids, start)
        return replace(encoded, dropped=encoded.dropped + draft.dropped, unseen=draft.unseen)

    def _tokenize(self, texts: Sequence[_Text], special: bool) -> dict[str, Tokens]:
        wanted = (part for text in texts if text.add_special_tokens == special for part in (text.whole, text.context))
        parts_of = {text: [text] if special else self._cuts.split(text) for text in wanted if text is not None}
        tokens_of: dict[str, Tokens] = {}
        # The tokenizer spreads a batch over the machine's cores.
        for distinct in in_batches(dict.fromkeys(chain.from_iterable(parts_of.values()))):
            batch = self.tokenizer(distinct, add_special_tokens=special, return_attention_mask=False, verbose=False)
            tokens_of |= {text: np.array(ids, np.int32) for text, ids in zip(distinct, batch["input_ids"], strict=True)}
        return {text: np.concatenate([tokens_of[part] for part in parts]) for text, parts in parts_of.items()}

    def _shortened_draft(self, sample: Sample, pictures: "list[Prepared]") -> _Draft:
        draft = self._draft(sample)
        if pictures and self._processor and isinstance(draft, _Text):
            whole = self._processor.expand(draft.whole, pictures)
            context = draft.context and self._processor.expand(draft.context, pictures, is_whole=False)
            draft = replace(draft, whole=whole, context=context)
        if isinstance(draft, _Text) and (cut := self.start_of_what_fits(draft.whole)):
            dropped = count_tokens(self.tokenizer, draft.whole[:cut])
            return replace(
                draft, whole=draft.whole[cut:], context=draft.context and draft.context[cut:], dropped=dropped
            )
        return draft

    def start_of_what_fits(self, text: str) -> int:
        """0, unless the text is so long that it must be refused or cut before it is tokenized."""
        cut = start_of_ending(self.tokenizer, text, self.max_length)
        if cut and not self._truncate:
            raise EncodingError(f"{len(text):,} characters is {self._too_long}")
        return cut

    def _draft(self, sample: Sample) -> _Draft:
        if sample.context_error:
            raise EncodingError(sample.context_error)
        finished = self._finished(sample)
        if sample.response_ids is not None and (finished is None or finished.startswith(sample.templated or "")):
            prompt = _as_ids(() if sample.prompt_ids is None else sample.prompt_ids)
            ending = (finished or "")[len(sample.templated or "") :]
            ending_ids = self.tokenizer.encode(ending, add_special_tokens=False) if ending else ()
            return np.concatenate([prompt, _as_ids(sample.response_ids), _as_ids(ending_ids)]), len(prompt)
        if self.tokenizer is None:
            raise EncodingError("this model has no tokenizer, so a row needs prompt_ids and response_ids")
        if finished is not None:
            return self._already_templated(sample, finished)
        if self._asks:
            return self._question(sample)
        if sample.response is None:
            raise EncodingError("this row has no response")
        prompt_turns, response_turns = sample.prompt_messages, sample.response_messages
        if sample.images:
            turns = with_images(prompt_turns + response_turns, sample.images)
            prompt_turns, response_turns = turns[: len(prompt_turns)], turns[len(prompt_turns) :]
        elif any(map(has_media, prompt_turns + response_turns)):
            raise EncodingError("a message's content is not text, and this model reads only text")
        if self._has_template:
            context = "" if self._find_responses else None
            if self._find_responses and prompt_turns:
                context = self.template.render(prompt_turns, sample.tools, generation_prompt=True)
            whole, unseen = self.template.render_whole(prompt_turns, response_turns, sample.tools)
            return _Text(self._ends.as_trained(whole), context, add_special_tokens=False, unseen=unseen)
        prompt_text, response_text = transcript(prompt_turns), transcript(response_turns)
        if self.reads_pairs:
            prompt_text, response_text = (t[self.start_of_what_fits(t) :] for t in (prompt_text, response_text))
            pair = self.tokenizer(prompt_text, response_text, verbose=False)
            return np.array(pair["input_ids"]), len(pair["input_ids"]) - sum(pair.get("token_type_ids", ()))
        self._tell_of_no_template()
        if isinstance(sample.prompt, list) and prompt_turns:
            prompt_text += "\n\n"
        return self._without_template(prompt_text + response_text, prompt_text if self._find_responses else None)

    def _finished(self, sample: Sample) -> str | None:
        """The templated text with its last turn ended, or None where the row is to be read some other way."""
        if sample.templated is None or not self._has_template:
            return sample.templated
        if not sample.prompt or not isinstance(sample.prompt, str):
            return self._ends.finish_text(sample.templated)
        try:
            return self._ends.finish_rollout(sample.templated, sample.prompt)
        except ForeignTemplateError as error:
            raise EncodingError(str(error)) from None

    def _question(self, sample: Sample) -> _Text:
        if not self._has_template:
            return self._without_template(transcript(sample.prompt_messages) + "\nAnswer:", None)
        text = self.template.render(sample.prompt_messages, generation_prompt=True)
        return _Text(text, None, add_special_tokens=False)

    def _already_templated(self, sample: Sample, text: str) -> _Text:
        context = _before_response(sample, text) if self._find_responses else None
        if not self._has_template:
            return self._without_template(text, context)
        return _Text(self.with_one_bos(text), context and self.with_one_bos(context), add_special_tokens=False)

    def _without_template(self, text: str, context: str | None) -> _Text:
        bos = self.tokenizer.bos_token
        return _Text(text, context, add_special_tokens=not (bos and text.startswith(bos)))

    def with_one_bos(self, text: str) -> str:
        """Trainers strip the template's BOS, or add their own to it."""
        bos = self._template_bos
        while bos and text.startswith(bos):
            text = text[len(bos) :]
        return bos + text

    @cached_property
    def _template_bos(self) -> str:
        """The BOS that the chat template begins with, or nothing."""
        bos = self.tokenizer.bos_token or ""
        probe = self.template.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
        return bos if probe.startswith(bos) else ""

    def _tell_of_no_template(self) -> None:
        if not self._told_of_no_template:
            self._told_of_no_template = True
            logger.warning(
                "The model's tokenizer has no chat template, so each response is joined straight to its prompt. "
                "If the model expects a format, write it into the prompts."
            )

    def checked(self, ids: NDArray[Any], start: int) -> Encoded:
        if not len(ids):
            raise EncodingError("this row has no tokens")
        if ids.min() < 0 or ids.max() >= self._vocab_size:
            position = int(np.argmax((ids < 0) | (ids >= self._vocab_size)))
            raise EncodingError(
                f"token id {ids[position]} at position {position} is outside the model's vocabulary of "
                f"{self._vocab_size}; ids must come from this model's own tokenizer"
            )
        dropped = max(0, len(ids) - self.max_length)
        if dropped and not self._truncate:
            raise EncodingError(f"{len(ids)} tokens is {self._too_long}")
        tokens = ids[dropped:].astype(np.int32)
        start = max(0, start - dropped)
        if dropped and self.reads_pairs:
            tokens[0], start = ids[0], max(1, start)
        return Encoded(tokens, start, dropped)


def or_error(step: Callable[..., T], *arguments: Any) -> T | EncodingError:
    try:
        return step(*arguments)
    except EncodingError as error:
        return error
    except InputError as error:
        return EncodingError(str(error))
    except Exception as error:  # templates and tokenizers raise whatever they like
        return EncodingError(f"the tokenizer or its chat template refused this row: {type(error).__name__}: {error}")


def _as_ids(values: Sequence[int]) -> NDArray[np.int64]:
    with suppress(struct.error, TypeError):
        if len(values) == 0 or type(values[0]) is not bool:  # struct would take a mask for ids
            return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)  # twice as fast as NumPy on a list
    raise EncodingError("token ids must be a flat list of whole numbers within the model's vocabulary")


def _before_response(sample: Sample, text: str) -> str:
    if isinstance(sample.prompt, str) and sample.prompt and text.startswith(sample.prompt):
        return sample.prompt
    if sample.response_text and sample.response_text in text:
        return text[: text.rindex(sample.response_text)]
    raise EncodingError("the templated text does not show where the response begins; give the prompt too")
