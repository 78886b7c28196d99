"""A workflow for AReaL. Its own runs a reward function in a pool of processes, and gives 0 to one that is slow."""

from concurrent.futures import Future
from typing import Any

from areal.infra import workflow_context
from areal.workflow.rlvr import RLVRWorkflow

from mindspeed_reward.adapters.connecting import connection_for
from mindspeed_reward.adapters.trainers_policy import TrainersPolicy
from mindspeed_reward.adapters.translation import sample_for
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.rollout import Rollout
from mindspeed_reward.rows.rollouts import finish_reason
from mindspeed_reward.sharing import submitted
from mindspeed_reward.types import Reward


class RewardWorkflow(RLVRWorkflow):
    """`RLVRWorkflow` with the config at `config`, or else MINDSPEED_REWARD_CONFIG, in place of `reward_fn`."""

    def __init__(self, gconfig: Any, tokenizer: Any, *, config: str | None = None, **options: Any) -> None:
        super().__init__(_never_called, gconfig, tokenizer, **options)
        self._connection = connection_for(config)
        self._policy = TrainersPolicy(self.tokenizer)

    async def _compute_rewards(self, resp: Any, prompt_str: str, task_data: dict[str, Any]) -> float:
        prompt = self.data_extract_prompt_fn(task_data)
        messages = prompt if isinstance(prompt, list) else None
        rollout = Rollout(resp.input_tokens, resp.output_tokens)
        evaluating = workflow_context.get().is_eval
        # The version of the weights is the number of finished steps.
        step = max(resp.output_versions, default=-1)
        known = {
            "trainer_step": step + (not evaluating) if step >= 0 else None,
            "evaluating": evaluating,
            "finish_reason": finish_reason(getattr(resp, "stop_reason", None)),
            "group_is_whole": False,
        }
        config = self._connection.config

        def submit() -> Future[list[Reward]]:
            sample = sample_for(messages, rollout, task_data, 0, config.columns, **known)
            return self._connection.submit([self._policy.read(sample)])

        (reward,) = await submitted(submit)
        return require_number(reward, config.on_skip)


def _never_called(*_: Any, **__: Any) -> float:
    raise NotImplementedError("RewardWorkflow scores in `_compute_rewards`, which this AReaL does not call.")
