"""A reward for a verifiers task: `fn = "mindspeed_reward.adapters.verifiers:reward"` under the task's `rewards`."""

from concurrent.futures import Future
from typing import Any

from mindspeed_reward.adapters.connecting import connection_for
from mindspeed_reward.adapters.translation import logged_scores, sample_for
from mindspeed_reward.errors import InputError
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.rows.nemo_gym import chat_tool
from mindspeed_reward.sharing import submitted
from mindspeed_reward.types import Reward


async def reward(trace: Any) -> float:
    """Score a trace's last branch with the config that MINDSPEED_REWARD_CONFIG names."""
    (result,) = await submitted(lambda: _submit(trace))
    number = require_number(result, connection_for().config.on_skip)
    trace.record_metrics(logged_scores(result))
    return number


def _submit(trace: Any) -> Future[list[Reward]]:
    connection = connection_for()
    nodes = trace.branches[-1].nodes if trace.branches else []
    if (start := next((place for place, node in enumerate(nodes) if node.sampled), None)) is None:
        raise InputError(f"trace {trace.id} has no turn that the policy wrote.")
    turns = [node.message.model_dump(exclude_none=True) for node in nodes]
    turns = [{"content": "", **turn} for turn in turns]
    fields = {**trace.task.data.model_dump(), "id": trace.id}
    fields.pop("image", None)  # the task's container, not a picture
    if trace.tools:
        fields["tools"] = [chat_tool(tool.model_dump(exclude_none=True)) for tool in trace.tools]
    known: dict[str, Any] = {
        "group_is_whole": False,
        "policy_tokens": getattr(trace.branches[-1], "num_output_tokens", None) or None,
        "finish_reason": "length" if getattr(trace, "is_truncated", False) else "stop",
    }
    sample = sample_for(turns[:start], turns[start:], fields, 0, connection.config.columns, **known)
    return connection.submit([sample])
