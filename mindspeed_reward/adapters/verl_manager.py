"""A reward manager for verl. verl's own give a reward function neither the prompt, the turns nor the group."""

from typing import Any

import numpy as np
from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager

from mindspeed_reward.adapters.callers import callers_variable
from mindspeed_reward.adapters.verl_job import VerlJob, overlong_penalty, uses_our_function
from mindspeed_reward.adapters.verl_rows import rollout_of


def _open(config: Any, tokenizer: Any = None) -> VerlJob | None:
    overlong_penalty(config, 0)  # checks its settings
    return VerlJob(config, tokenizer) if uses_our_function(config) else None


class PromptRewardManager(NaiveRewardManager):
    """Scores rollouts from their tokens. Another reward function is called as usual, with the prompt added."""

    def __init__(self, config: Any, tokenizer: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(config, tokenizer, *arguments, **options)
        self._job = _open(config, tokenizer)

    async def run_single(self, data: Any) -> dict[str, Any]:
        last = data[-1:]
        tensors, fields = last[0].batch, last[0].non_tensor_batch
        if self._job is not None:
            info = await self._job.score(tensors, fields, turns_apart=len(data) > 1)
            result = {"reward_score": info["score"], "reward_extra_info": info}
        else:
            # A new array, as a slice shares its values with the trainer's batch.
            extra_info = {**(fields.get("extra_info") or {}), "raw_prompt": list(fields["raw_prompt"])}
            last.non_tensor_batch["extra_info"] = np.array([extra_info])
            result = await super().run_single(last)
        if (penalty := overlong_penalty(self.config, len(rollout_of(tensors, fields).response_ids))) is not None:
            result["reward_score"] += penalty
            result["reward_extra_info"] |= {"overlong_reward": penalty, "overlong": penalty < 0}
        return result


# verl builds its managers in actors whose errors it swallows, and then generates for ever. Its driver only imports
# this module, so this is the one place where a wrong config can stop the job.
if (_drivers_config := callers_variable("resolve_reward_manager_cls", "config")) is not None:
    _open(_drivers_config)
