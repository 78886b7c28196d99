"""A reward manager for verl that hands `compute_score` the prompt, which verl's own keep back."""

from typing import Any

import numpy as np
from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager


class PromptRewardManager(NaiveRewardManager):
    async def run_single(self, data: Any) -> dict[str, Any]:
        last = data[-1:]
        fields = last.non_tensor_batch
        extra_info = fields["extra_info"][0] if "extra_info" in fields else None
        # A new array, as a slice shares its values with the trainer's batch.
        fields["extra_info"] = np.array([{**(extra_info or {}), "raw_prompt": list(fields["raw_prompt"][0])}])
        return await super().run_single(last)
