"""A reward worker for ROLL's RLVR pipeline: `worker_cls: mindspeed_reward.adapters.roll.RewardWorker`."""

from typing import Any

import torch
from roll.distributed.executor.worker import Worker
from roll.distributed.scheduler.decorator import Dispatch, register
from roll.distributed.scheduler.protocol import DataProto
from roll.models.model_providers import default_tokenizer_provider

from mindspeed_reward.adapters.connecting import connection_for
from mindspeed_reward.adapters.trainers_policy import TrainersPolicy
from mindspeed_reward.adapters.translation import sample_for
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.rollout import Rollout
from mindspeed_reward.runtime.threads import result_of
from mindspeed_reward.sample import Sample

_EXPANDED = "with is_num_return_sequences_expand, ROLL sends its responses one at a time."


class RewardWorker(Worker):
    """Scores with the config that MINDSPEED_REWARD_CONFIG names. `model_args` must name the policy."""

    def __init__(self, worker_config: Any) -> None:
        super().__init__(worker_config=worker_config)
        self.rank_info.dp_rank, self.rank_info.dp_size = self.rank_info.rank, self.rank_info.world_size
        self._policy = TrainersPolicy(default_tokenizer_provider(model_args=worker_config.model_args))

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def initialize(self, pipeline_config: Any) -> None:
        self._has_groups = not getattr(pipeline_config, "is_num_return_sequences_expand", False)
        self._connection = connection_for(no_groups=None if self._has_groups else _EXPANDED)

    @register(dispatch_mode=Dispatch.DP_MP_COMPUTE, clear_cache=False)
    def compute_rewards(self, data: Any) -> Any:
        count = len(data)
        # One prompt's responses. Another scheduler shares a batch out among the workers, wherever its groups end.
        whole = self._has_groups and count == data.meta_info.get("generation_config", {}).get("num_return_sequences")
        results = result_of(self._connection.submit([self._sample(data, row, whole) for row in range(count)]))
        rewards = torch.tensor([require_number(result, self._connection.config.on_skip) for result in results])
        tensors = {
            "token_level_rewards": torch.zeros_like(data.batch["responses"], dtype=torch.float32),
            "response_level_rewards": rewards,
            "scores": rewards.clone(),
        }
        return DataProto.from_dict(tensors=tensors)

    def _sample(self, data: Any, row: int, whole: bool) -> Sample:
        ids = data.batch["input_ids"][row]
        prompt, response = (ids[data.batch[name][row].bool()].tolist() for name in ("prompt_mask", "response_mask"))
        fields = {name: values[row] for name, values in data.non_tensor_batch.items()}
        if "ground_truth" in fields:
            fields.setdefault("answer", fields["ground_truth"])
        limit = data.meta_info.get("generation_config", {}).get("max_new_tokens")
        known = {
            "group_is_whole": whole,
            "trainer_step": data.meta_info.get("global_step"),
            "finish_reason": self._policy.finish_reason(response, limit),
        }
        renames = self._connection.config.columns
        return self._policy.read(sample_for(None, Rollout(prompt, response), fields, row, renames, **known))
