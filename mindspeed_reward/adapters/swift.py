"""The ms-swift plug-in. Importing it registers the reward function `mindspeed_reward`."""

from collections.abc import Sequence
from typing import Any

from swift.rewards import ORM, orms

from mindspeed_reward.adapters.callers import calling_trainer, step_fields
from mindspeed_reward.adapters.connecting import config_path
from mindspeed_reward.adapters.swift_rows import loss_masks, sample_from_chat
from mindspeed_reward.adapters.trainers_policy import TrainersPolicy, configured_policy
from mindspeed_reward.adapters.translation import rows_of
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.sample import Sample
from mindspeed_reward.sharing import Callers, connect
from mindspeed_reward.tokens.loading import load_tokenizer


class MindSpeedReward(ORM):
    """Scores with the config that MINDSPEED_REWARD_CONFIG names."""

    def __init__(self, args: Any = None, **_: Any) -> None:
        super().__init__(args)
        self._args = args
        self._connection = connect(config_path(), Callers.RANKS)
        self._policy: TrainersPolicy | None = None

    def __call__(
        self, completions: Sequence[Any], messages: Sequence[Sequence[Any]] = (), **columns: Any
    ) -> list[float | None]:
        config, state = self._connection.config, columns.get("trainer_state")
        trainer = calling_trainer(state)

        def read() -> list[Sample]:
            self._policy = self._policy or self._find_policy(trainer)
            rows = rows_of(columns, len(completions))
            masks = loss_masks(rows, has_scheduler=bool(getattr(self._args, "multi_turn_scheduler", None)))
            samples = []
            for position, (chat, completion) in enumerate(zip(messages, completions, strict=True)):
                chat = [*chat[:-1], {"role": "assistant", "content": completion}]
                given = (chat, rows[position], masks[position], position, config.columns)
                samples.append(sample_from_chat(self._policy, *given, **step_fields(state, trainer)))
            return samples

        # Megatron-SWIFT may give no state, and its ranks call together all the same.
        rewards = self._connection.score(read, all_ranks_call="trainer_state" in columns)
        # ms-swift counts None as 0, which is right only where another function scores the row.
        is_alone = len(getattr(self._args, "reward_funcs", ())) == 1 and not (
            getattr(self._args, "reward_model", None) or getattr(self._args, "use_gym_env", None)
        )
        return [
            None if reward.status == "skipped" and not is_alone else require_number(reward, config.on_skip)
            for reward in rewards
        ]

    def _find_policy(self, trainer: Any) -> TrainersPolicy | None:
        if (processor := getattr(trainer, "processing_class", None)) is not None:
            return TrainersPolicy(processor)
        if isinstance(folder := getattr(self._args, "model_dir", None) or getattr(self._args, "model", None), str):
            return TrainersPolicy(load_tokenizer(folder, trust_remote_code=True))  # as ms-swift has loaded it
        return configured_policy(self._connection.config)


orms["mindspeed_reward"] = MindSpeedReward
