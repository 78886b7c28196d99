"""slime's reward function, for `--custom-rm-path mindspeed_reward.adapters.slime.reward`."""

import json
from collections.abc import Mapping
from concurrent.futures import Future
from functools import cache
from typing import Any

from mindspeed_reward.adapters.callers import callers_variable
from mindspeed_reward.adapters.connecting import connection_for
from mindspeed_reward.adapters.rollouts import Rollout
from mindspeed_reward.adapters.translation import label_columns
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.sample import Sample
from mindspeed_reward.sharing import Connection, submitted
from mindspeed_reward.tokens.transcripts import Transcripts
from mindspeed_reward.types import Reward


async def reward(args: Any, samples: Any, **_: Any) -> Any:
    """For one sample or a list, with the config that MINDSPEED_REWARD_CONFIG names."""
    is_list = isinstance(samples, list)
    is_group = is_list and bool(getattr(args, "group_rm", False))
    callers = (callers_variable(name, "evaluation") for name in ("generate_and_rm", "generate_and_rm_group"))
    known = {"whole_group": is_group, "evaluating": next((said for said in callers if said is not None), None)}

    def connection() -> Connection:
        return connection_for(no_groups=None if is_group else "slime gives whole groups only with --group-rm.")

    def submit() -> Future[list[Reward]]:
        rows = enumerate(samples if is_list else [samples])
        return connection().submit([_sample(args, row, at, connection().config.columns, known) for at, row in rows])

    numbers = [require_number(result, connection().config.on_skip) for result in await submitted(submit)]
    keys = [key for name in ("reward_key", "eval_reward_key") if (key := getattr(args, name, None))]
    answers = [dict.fromkeys(keys, number) if keys else number for number in numbers]
    return answers if is_list else answers[0]


def _sample(args: Any, given: Any, position: int, renames: Mapping[str, str], known: dict[str, Any]) -> Sample:
    transcripts = _transcripts(args.hf_checkpoint, json.dumps(getattr(args, "apply_chat_template_kwargs", None)))
    fields = {**(given.metadata or {}), **label_columns(given.label)}
    fields |= {"id": given.index, "group": given.group_index}
    if images := (given.multimodal_inputs or {}).get("images"):
        fields["images"] = images
    messages = None if isinstance(given.prompt, str) else given.prompt
    split = len(given.tokens) - given.response_length
    prompt_ids, response_ids = given.tokens[:split], given.tokens[split:]
    if not given.tokens:  # a generate function of the user's may keep only the text
        texts = ("" if messages else given.prompt, given.response)
        prompt_ids, response_ids = (transcripts.tokenizer.encode(text, add_special_tokens=False) for text in texts)
    rollout = Rollout(transcripts, prompt_ids, response_ids, messages, given.loss_mask)
    return rollout.sample(fields, position, renames, **known)


@cache
def _transcripts(checkpoint: str, options: str) -> Transcripts:
    from transformers import AutoTokenizer

    # As slime has already loaded it in this process.
    return Transcripts(AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=True), json.loads(options))
