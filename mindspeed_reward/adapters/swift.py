"""The ms-swift plug-in. Importing it registers the reward function `mindspeed_reward`."""

from collections.abc import Mapping, Sequence
from typing import Any

from swift.rewards import ORM, orms

from mindspeed_reward.adapters.callers import callers_variable, calling_trainer, moment_of
from mindspeed_reward.adapters.connecting import config_path
from mindspeed_reward.adapters.translation import rows_of, sample_for, trainer_rewards
from mindspeed_reward.errors import InputError
from mindspeed_reward.sample import Sample
from mindspeed_reward.sharing import Callers, connect
from mindspeed_reward.tokens.transcripts import policy_turn, split_by_mask


class MindSpeedReward(ORM):
    """Scores with the config that MINDSPEED_REWARD_CONFIG names."""

    def __init__(self, args: Any = None, **_: Any) -> None:
        super().__init__(args)
        self._connection = connect(config_path(), Callers.RANKS)
        self._policy = getattr(args, "model_dir", None) or getattr(args, "model", None)
        self._tokenizer: Any = None

    def __call__(
        self, completions: Sequence[Any], messages: Sequence[Sequence[Any]] = (), **columns: Any
    ) -> list[float | None]:
        state = columns.get("trainer_state")
        trainer = calling_trainer(state)
        if (processor := getattr(trainer, "processing_class", None)) is not None:
            self._tokenizer = getattr(processor, "tokenizer", processor)

        masks = _loss_masks(len(completions))

        def read() -> list[Sample]:
            rows = zip(messages, completions, rows_of(columns, len(completions)), masks, strict=True)
            return [self._sample(*row, position, moment_of(state, trainer)) for position, row in enumerate(rows)]

        # Megatron-SWIFT may give no state, and its ranks call together all the same.
        return trainer_rewards(
            self._connection.score(read, all_ranks_call="trainer_state" in columns), self._connection.config
        )

    def _sample(
        self,
        chat: Sequence[Any],
        completion: Any,
        row: dict[str, Any],
        masks: Sequence[Sequence[int]],
        position: int,
        moment: dict[str, Any],
    ) -> Sample:
        if "solution" in row:  # ms-swift's name for the gold answer
            row.setdefault("answer", row["solution"])
        if row.get("prompt_id"):  # in a rollout of several turns, the messages before the last differ
            row.setdefault("group", row["prompt_id"])
        turns = [self._readable(turn, position) for turn in (*chat[:-1], {"role": "assistant", "content": completion})]
        sampled = row.get("response_token_ids") or []
        sampled = [sampled] if sampled and isinstance(sampled[0], int) else sampled
        start = _first_policy_turn(turns, len(sampled))
        written, count = self._written(turns[start:], sampled, masks, position)
        response = turns[-1]["content"] if len(written) == 1 else written
        columns = self._connection.config.columns
        return sample_for(turns[:start], response, row, position, columns, policy_tokens=count or None, **moment)

    def _written(
        self,
        turns: list[dict[str, Any]],
        sampled: Sequence[Sequence[int]],
        masks: Sequence[Sequence[int]],
        position: int,
    ) -> tuple[list[Any], int]:
        """The response's turns, and the policy's tokens in them. A scheduler may put a tool's result inside a turn."""
        written: list[Any] = []
        count, masked = sum(map(len, sampled)), zip(sampled, masks, strict=False)
        for turn in turns:
            ids, mask = next(masked, ((), ())) if turn["role"] == "assistant" else ((), ())
            if 0 in mask and (split := split_by_mask(self._policy_tokenizer(position), ids, mask)):
                written += split.response
                count -= len(ids) - split.policy_tokens
            else:
                written.append(_with_calls(turn))
        return written, count

    def _readable(self, turn: Mapping[str, Any], position: int) -> dict[str, Any]:
        """The policy's turns may be token ids, alone or beside their loss mask."""
        content = turn.get("content")
        ids = content.get("token_ids") if isinstance(content, Mapping) else content
        if isinstance(ids, list) and all(type(token) is int for token in ids):
            content = self._policy_tokenizer(position).decode(ids, skip_special_tokens=True)
        return {key: value for key, value in {**turn, "content": content}.items() if value is not None}

    def _policy_tokenizer(self, position: int) -> Any:
        if self._tokenizer is None:
            if not isinstance(self._policy, str):
                raise InputError(f"row {position} has a turn as token ids, and ms-swift named no model to decode it.")
            from transformers import AutoTokenizer

            self._tokenizer = AutoTokenizer.from_pretrained(self._policy)
        return self._tokenizer


def _loss_masks(rows: int) -> list[Sequence[Sequence[int]]]:
    """For each row, a mask for each sampled turn. ms-swift does not pass them."""
    samples = callers_variable("compute_rewards_per_func", "samples") or ()
    if len(samples) != rows:
        return [()] * rows
    return [getattr(sample, "response_loss_mask", None) or () for sample in samples]


def _first_policy_turn(turns: list[dict[str, Any]], sampled_turns: int) -> int:
    """The turns that were sampled are the last ones. Without their number, they follow the user's last turn."""
    answers = [place for place, turn in enumerate(turns) if turn["role"] == "assistant"]
    if 0 < sampled_turns <= len(answers):
        return answers[-sampled_turns]
    asked = max((place for place, turn in enumerate(turns) if turn["role"] == "user"), default=-1)
    return next(place for place in answers if place > asked)


def _with_calls(turn: dict[str, Any]) -> dict[str, Any]:
    is_raw = turn["role"] == "assistant" and isinstance(turn.get("content"), str) and not turn.get("tool_calls")
    return {**turn, **policy_turn(turn["content"])} if is_raw else turn


orms["mindspeed_reward"] = MindSpeedReward
