"""A policy's tokenizer, which reads the policy's tokens or raw text back into turns."""

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from mindspeed_reward.errors import ConfigError, InputError
from mindspeed_reward.rollout import Rollout, Vocabulary
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.controls import ControlTokens
from mindspeed_reward.tokens.framing import Exchange
from mindspeed_reward.tokens.known_families import read_raw_text
from mindspeed_reward.tokens.learning import Learner
from mindspeed_reward.tokens.loading import vocabulary_of
from mindspeed_reward.tokens.markers import without_last
from mindspeed_reward.tokens.probes import Prober
from mindspeed_reward.tokens.prompts import PromptReader, tools_in
from mindspeed_reward.tokens.round_trip import round_trip_failure


class _Cut(NamedTuple):
    """A response, cut into the policy's turns."""

    exchanges: list[Exchange]
    mask: Sequence[int]
    turn_ends: list[int]


class Policy:
    """Undoes the policy's chat template. `template_options` are the trainer's `chat_template_kwargs`.

    Raises ConfigError if what the template writes cannot be read back.
    """

    def __init__(self, tokenizer: Any, template_options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self._options = dict(template_options or {})
        self._controls = ControlTokens(tokenizer)
        prober = Prober(tokenizer, self._options, self._controls)
        self._syntax = Learner(tokenizer, prober, self._controls).syntax()
        if getattr(tokenizer, "chat_template", None) and (failure := round_trip_failure(self._syntax, prober)):
            name = getattr(tokenizer, "name_or_path", "") or "the policy"
            raise ConfigError(
                f"The chat template of {name} cannot be used to read rollouts: {failure}. "
                "Send each rollout as chat messages, with its `reasoning_content` and `tool_calls`."
            )
        self._prompts = PromptReader(self._syntax, prober)
        self._usual_cue = self._syntax.cue(prober.after_question([], ask=True))
        self._prompt_text = lru_cache(maxsize=64)(self._controls.marked_text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self.tokenizer, self._options)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.tokenizer)

    def text(self, ids: Sequence[int]) -> str:
        """Tokens as text, with their control tokens."""
        _check_ids(ids)
        return self._controls.text(ids)

    def is_templated(self, text: str) -> bool:
        """Whether a prompt stands under the policy's chat template."""
        header = self._controls.restore(self._syntax.framing.header)
        return bool(header.strip()) and header in text

    def read(self, sample: Sample) -> Sample:
        """The sample with its `rollout`, or else its raw text, read into a prompt, tools and a response.

        With an empty prompt, the response may be a whole conversation under the template, which is then cut in two.
        """
        if sample.rollout is None:
            return sample if sample.opening is not None else self._read_text(sample)
        return sample if sample.rollout.vocabulary is not None else self._read_tokens(sample, sample.rollout)

    def _read_tokens(self, sample: Sample, rollout: Rollout) -> Sample:
        _check_ids(rollout.prompt_ids)
        _check_ids(rollout.response_ids)
        if not len(rollout.prompt_ids) and not sample.prompt and rollout.mask is None:
            ids = rollout.response_ids
            count = self._count(ids, 0, self._prompts.prompt_of(self._controls.marked_text(ids)))
            rollout = Rollout(ids[:count], ids[count:])
        prompt = self._prompt_text(tuple(rollout.prompt_ids))
        cue = self._syntax.cue(prompt)
        cut = self._cut(rollout, cue)
        if isinstance(sample.prompt, list):
            sample = replace(sample, tools=sample.tools or tools_in(prompt), templated=None)
        elif read := self._with_prompt(sample, prompt):
            sample = read
        elif self.is_templated(text := self._controls.restore(prompt)):
            sample = replace(sample, prompt=text, templated=text + self.text(rollout.response_ids))
        else:
            sample = replace(sample, prompt=self._syntax.plain(prompt), templated=None)
        response, opening = self._syntax.response(cut.exchanges, cue, sample.tools or tools_in(prompt))
        vocabulary = self.vocabulary.used_by(rollout.prompt_ids, rollout.response_ids)
        rollout = replace(rollout, mask=cut.mask, turn_ends=cut.turn_ends, vocabulary=vocabulary)
        return replace(
            sample,
            response=response,
            opening=opening,
            rollout=rollout,
            prompt_ids=None,
            response_ids=None,
            policy_tokens=rollout.policy_tokens,
        )

    def _read_text(self, sample: Sample) -> Sample:
        syntax, mark = self._syntax, self._controls.mark
        if not sample.prompt and isinstance(whole := sample.response, str):
            prompt = self._controls.restore(self._prompts.prompt_of(mark(whole)))
            sample = replace(sample, prompt=prompt, response=whole[len(prompt) :]) if prompt else sample
        if isinstance(sample.prompt, str) and self.is_templated(sample.prompt):
            cue = syntax.cue(mark(sample.prompt))
            sample = self._with_prompt(sample, mark(sample.prompt)) or sample
        else:
            cue = self._cue_for(sample)
        sample = read_raw_text(sample, syntax, cue, mark)
        return replace(sample, opening=sample.opening or "")

    def _cue_for(self, sample: Sample) -> str:
        """What the policy's turn began with, where its prompt came without the template."""
        if not isinstance(sample.response, str):
            return ""
        # A text that is finished and never closes the thinking had none, or a server has taken it out.
        text = self._controls.mark(sample.response)
        is_closed = any(closer in text for _, closer in self._syntax.turns.thinking)
        has_stop_token = without_last(text, self._syntax.framing.end_tokens) != text
        is_finished = has_stop_token or sample.finish_reason not in (None, "length")
        return sample.opening_of(0) or (self._usual_cue if is_closed or not is_finished else "")

    def _with_prompt(self, sample: Sample, text: str) -> Sample | None:
        """The sample with the messages and tools behind its prompt. None where they cannot stand in for the text."""
        prompt = self._prompts.read(text, json.dumps(sample.tools))
        has_prefill = self._syntax.has_prefill(self._syntax.cue(text))
        if prompt is None or has_prefill or (prompt.has_media and not sample.images):
            return None
        return replace(sample, prompt=list(prompt.messages), tools=sample.tools or prompt.tools, templated=None)

    def _cut(self, rollout: Rollout, cue: str) -> _Cut:
        """A mask decides who wrote each token. The template decides where there is none."""
        ids, given = rollout.response_ids, rollout.mask
        if given is None or not any(given):
            cut = self._cut_by_template(ids, cue)
            return cut if given is None else cut._replace(mask=given)
        # Zeros at the start are what the template, or an earlier version of the policy, wrote.
        first = list(given).index(1)
        mask = [*self._cut_by_template(ids[:first], cue).mask, *given[first:]] if first else given
        return self._cut_by_mask(ids, mask)._replace(mask=given)

    def _cut_by_mask(self, ids: Sequence[int], mask: Sequence[int]) -> _Cut:
        exchanges: list[Exchange] = []
        turn_ends: list[int] = []
        end = 0
        for is_own, run in groupby(mask):
            start, end = end, end + len(list(run))
            text = self._marked_part(ids, start, end)
            if not is_own:
                exchanges[-1] = exchanges[-1]._replace(others=text)
            elif exchanges and not self._is_interruption(exchanges[-1]):
                exchanges[-1] = Exchange("".join(exchanges[-1]) + text, "")
                turn_ends[-1] = end - 1
            else:
                exchanges.append(Exchange(text, ""))
                turn_ends.append(end - 1)
        return _Cut(exchanges, mask, turn_ends)

    def _is_interruption(self, exchange: Exchange) -> bool:
        """Trainers also mask white space and markers that they add within a turn, such as a forced end of thinking."""
        others = exchange.others.strip()
        return bool(others) and all(others != closer for _, closer in self._syntax.turns.thinking)

    def _marked_part(self, ids: Sequence[int], start: int, end: int) -> str:
        # SentencePiece drops the space that begins a text, so the token before is decoded too.
        before = self._controls.marked_text(ids[start - 1 : start]) if start else ""
        text = self._controls.marked_text(ids[max(0, start - 1) : end])
        return text[len(before) :] if text.startswith(before) else self._controls.marked_text(ids[start:end])

    def _cut_by_template(self, ids: Sequence[int], cue: str) -> _Cut:
        exchanges = list(self._syntax.framing.exchanges(self._controls.marked_text(ids), cue))
        mask: list[int] = []
        turn_ends = []
        for number, (own, others) in enumerate(exchanges, 1):
            is_last = number == len(exchanges)
            mask += [1] * (len(ids) - len(mask) if is_last and not others else self._count(ids, len(mask), own))
            turn_ends += [len(mask) - 1] if mask else []
            mask += [0] * (len(ids) - len(mask) if is_last else self._count(ids, len(mask), others))
        return _Cut(exchanges, mask, turn_ends)

    def _count(self, ids: Sequence[int], start: int, marked: str) -> int:
        """How many tokens from `start` spell this text."""
        text = self._controls.restore(marked)
        guess = len(self.tokenizer.encode(text, add_special_tokens=False))
        if self._marked_part(ids, start, start + guess) == marked:
            return min(guess, len(ids) - start)
        # A policy need not split its text into tokens as its tokenizer would.
        counts = range(min(len(ids) - start, len(text.encode(errors="replace"))))
        return bisect_left(counts, len(marked), key=lambda count: len(self._marked_part(ids, start, start + count)))


def _check_ids(ids: Sequence[int]) -> None:
    if len(ids) and min(ids) < 0:
        raise InputError(f"{min(ids)} is not a token id.")
