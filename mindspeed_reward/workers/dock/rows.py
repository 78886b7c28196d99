"""Reading a dock's cells, which are all tensors, into rollouts and columns, and those into samples."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from mindspeed_reward.errors import ConfigError, InputError, RowError
from mindspeed_reward.rollout import Rollout
from mindspeed_reward.rows.columns import Columns, rename_columns
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.policy import Policy
from mindspeed_reward.workers.dock.client import Docks
from mindspeed_reward.workers.dock.loop import Dispatch
from mindspeed_reward.workers.dock.multimodal import fetch_media

MASK = "response_mask"
CATEGORY = "categories"
_TOOL_CALLS = "tool_call_num"
# A multimodal job lists these among its additional keys. They are the policy's inputs, and no data of the row's.
_POLICY_INPUTS = ("input_ids", "input_ids_length", "attention_mask", "position_ids")


def unwrap_tokenizer(tokenizer: Any) -> Any:
    """The Hugging Face tokenizer that this is, or that the orchestrator's wrapper holds. None if it is neither."""
    inner = tokenizer if hasattr(tokenizer, "get_vocab") else getattr(tokenizer, "tokenizer", None)
    return inner if hasattr(inner, "decode") else None


def data_columns(megatron_config: Any, rl_config: Any) -> list[str]:
    """The dock's columns that scorers see as a row's columns."""
    keys = getattr(megatron_config, "dataset_additional_keys", None) or ()
    names = [name for name in keys if name not in (MASK, *_POLICY_INPUTS)]
    if getattr(rl_config, "multi_turn_enable", False) and _TOOL_CALLS not in names:
        names.append(_TOOL_CALLS)
    return names


@dataclass(frozen=True)
class LengthLimits:
    """The lengths at which the trainer stops the policy. Each is None where it is not known."""

    response: int | None = None
    sequence: int | None = None

    @classmethod
    def from_configs(cls, rl_config: Any, generate_config: Any) -> "LengthLimits":
        sampling = getattr(generate_config, "sampling_config", None) or {}
        response = sampling.get("max_tokens") if hasattr(sampling, "get") else getattr(sampling, "max_tokens", None)
        if getattr(rl_config, "multi_turn_enable", False):
            response = getattr(rl_config, "max_total_response_length", None)
        elif getattr(rl_config, "overlong_buffer_enable", False):
            response = response or getattr(rl_config, "rollout_max_tokens", None)
        return cls(response or None, getattr(generate_config, "max_model_len", None))

    def reached_by(self, rollout: Rollout) -> bool | None:
        """None if that cannot be told."""
        if self.sequence and len(rollout.prompt_ids) + len(rollout.response_ids) >= self.sequence:
            return True
        return None if self.response is None else len(rollout.response_ids) >= self.response


class RowReader:
    """Turns a dispatch into samples that hold the policy's tokens, the row's columns and its images.

    `tokenizer` is the policy's. With none, a column of tokens stays a list of ids. `prompt_columns` is either
    `prompts`, or `input_ids` and `prompt_length`. With `text_only`, neither images nor masks are asked for.
    """

    def __init__(
        self,
        megatron_config: Any,
        rl_config: Any,
        generate_config: Any,
        tokenizer: Any,
        prompt_columns: Sequence[str],
        *,
        text_only: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        added_tokens = getattr(tokenizer, "added_tokens_decoder", {})
        self._control_ids = {number for number, token in added_tokens.items() if token.special}
        self._control_ids.update(getattr(tokenizer, "all_special_ids", ()))
        self._group_size = getattr(rl_config, "n_samples_per_prompt", None) or 1
        self._is_multimodal = bool(getattr(rl_config, "is_multimodal", False))
        self._limits = LengthLimits.from_configs(rl_config, generate_config)
        self._reads_images = not text_only
        self._data_columns = data_columns(megatron_config, rl_config)
        # The columns that a row must have before the worker takes it.
        self.columns = [*prompt_columns, "responses", "response_length", *self._data_columns]
        additional_keys = getattr(megatron_config, "dataset_additional_keys", None) or ()
        promises_masks = getattr(rl_config, "multi_turn_enable", False) or MASK in additional_keys
        if promises_masks and not text_only:
            self.columns.append(MASK)

    def check_docks(self, docks: Docks) -> None:
        if self._is_multimodal and docks.media is None:
            raise ConfigError("is_multimodal is set, but init_transfer_dock was given no multimodal dock (mm_td).")

    def read(self, docks: Docks, dispatch: Dispatch, masks: Mapping[int, torch.Tensor]) -> list[Sample]:
        """`masks` has the `response_mask` of each row that has one, by the row's index."""
        # A multimodal job's labels are text, which only the multimodal dock can hold.
        has_media_labels = self._is_multimodal and "labels" not in self._data_columns
        media = fetch_media(
            docks, dispatch.indexes, self._group_size, images=self._reads_images, labels=has_media_labels
        )
        # A worker's share of the rows may cut a group.
        rows_of_group = Counter(row // self._group_size for row in dispatch.indexes)
        samples = []
        for position, row in enumerate(dispatch.indexes):
            cells = {name: column[position] for name, column in dispatch.cells.items()}
            try:
                rollout = self._rollout(cells, masks.get(row))
                columns = {name: self._value(name, cells[name]) for name in self._data_columns}
            except InputError as error:
                raise RowError(f"Row {row} of the dock cannot be read: {error}") from error
            if media[position].label is not None:
                columns["labels"] = media[position].label
            group = row // self._group_size
            sample = Sample(
                row,
                group=group,
                group_key=str(group),
                group_is_whole=rows_of_group[group] == self._group_size,
                rollout=rollout,
                finish_reason=self._finish_reason(rollout),
                policy_tokens=rollout.policy_tokens,
                columns=columns,
                images=media[position].images,
                context_error=media[position].error,
            )
            samples.append(sample)
        return samples

    def _rollout(self, cells: Mapping[str, torch.Tensor], mask: torch.Tensor | None) -> Rollout:
        length = int(cells["response_length"])
        if "prompts" in cells:
            prompt_ids = cells["prompts"].tolist()
            tokens = prompt_ids + cells["responses"].tolist()
            start, split = 0, len(prompt_ids)
        else:
            tokens = cells["input_ids"].tolist()
            start, split = 0, int(cells["prompt_length"])
            # A multimodal job pads the prompt on its left, and leaves that padding out of prompt_length.
            if self._is_multimodal and tokens[len(tokens) - length :] == cells["responses"][:length].tolist():
                start = max(0, len(tokens) - length - split)
        end = start + split + length
        if min(split, length) < 0 or end > len(tokens):
            raise InputError(
                f"its prompt has a length of {split} and its response of {length}, but it has {len(tokens)} tokens."
            )
        if min(tokens[start:end], default=0) < 0:
            raise InputError(f"it holds {min(tokens[start:end])}, which is not a token id.")
        # MindSpeed-RL's masks are floats.
        flags = None if mask is None else [int(bool(flag)) for flag in mask[:length].tolist()]
        return Rollout(tokens[start : start + split], tokens[start + split : end], flags)

    def _finish_reason(self, rollout: Rollout) -> str | None:
        """A dock does not say why the policy stopped, so it is told from the last token and the length."""
        if rollout.response_ids and rollout.response_ids[-1] in self._control_ids:
            return "stop"
        # MindSpeed-RL drops a stop token that is also the pad token, so a known limit decides before its absence does.
        reached_limit = self._limits.reached_by(rollout)
        if reached_limit is None and self._tokenizer is None:
            return None
        return "stop" if reached_limit is False else "length"

    def _value(self, name: str, cell: torch.Tensor) -> Any:
        """A cell as a scorer sees it: tokens as text, and numbers as they are."""
        values = cell.tolist()
        if len(values) == 1 and (cell.is_floating_point() or name == _TOOL_CALLS):
            return values[0]
        if name == CATEGORY:
            return self._category(values)
        if self._tokenizer is None or (cell.is_floating_point() and values):
            return values
        return self._decode(values, name)

    def _category(self, values: list[int]) -> int | str:
        """MindSpeed-RL's preprocessor tokenizes the text "0", and other trainers put the number itself."""
        if not values:
            raise InputError(f"its `{CATEGORY}` is empty. Give it 0 for the reward model, or 1 for the rules.")
        if self._tokenizer is not None and values != [0]:
            text = self._decode(values, CATEGORY).strip()
            with suppress(ValueError, OverflowError):
                return int(float(text))
            # The ids of small numbers are those of punctuation and control tokens, never of a name such as `math`.
            if any(map(str.isalpha, text)):
                return text
        return values[0]

    def _decode(self, ids: list[int], column: str) -> str:
        if min(ids, default=0) < 0:
            raise InputError(f"it has {min(ids)} in {column}, which should hold token ids.")
        return self._tokenizer.decode(ids, skip_special_tokens=True)


def as_conversation(sample: Sample, policy: Policy | None, column_names: Mapping[str, str]) -> Sample:
    """A dock's sample as a reward config reads it: in turns, and with the config's `columns` applied."""
    rollout = sample.rollout
    assert rollout is not None
    columns = {**sample.columns, "finish_reason": sample.finish_reason} if sample.finish_reason else sample.columns
    sample = replace(sample, columns=Columns(rename_columns(columns, column_names)))
    if policy is None:  # the ids are taken to be the reward model's own
        return replace(sample, prompt_ids=rollout.prompt_ids, response_ids=rollout.response_ids)
    try:
        return policy.read(sample)
    except InputError as error:
        raise RowError(f"Row {sample.id} of the dock cannot be read: {error}") from error


def as_flat_text(sample: Sample, tokenizer: Any) -> Sample:
    """A dock's sample as MindSpeed-RL's verifiers read it: each side as one text, without control tokens."""
    assert sample.rollout is not None
    prompt = tokenizer.decode(sample.rollout.prompt_ids, skip_special_tokens=True)
    response = tokenizer.decode(sample.rollout.response_ids, skip_special_tokens=True)
    return replace(sample, prompt=prompt, response=response, rollout=None)
