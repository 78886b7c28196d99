"""One rollout, in the shape in which each trainer sends it. The trainers' base classes are stand-ins.

A sender takes a `Case` and the test's place, and returns the reward.
"""

import asyncio
import json
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from itertools import groupby
from types import SimpleNamespace as Namespace
from unittest.mock import MagicMock

import numpy as np
import torch

from mindspeed_reward.adapters import openrlhf, slime, trl_reward, verifiers, verl
from mindspeed_reward.adapters.verl_job import VerlJob
from tests.chat_templates import FAMILIES, ids_of, play, policy_tokenizer

SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": SCHEMA}}
CALL = {"type": "function", "function": {"name": "find", "arguments": {"q": "six"}}}
PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "6 x 7?"}]


@dataclass
class Case:
    family: str
    turns: list
    tools: list | None = None
    answer = "42"

    @property
    def tokenizer(self):
        return policy_tokenizer(self.family)

    @cached_property
    def played(self):
        return play(self.family, PROMPT, self.turns, self.tools)

    @property
    def is_cut_off(self):
        return not self.turns[-1]["content"]

    @property
    def limit(self):
        """The most tokens that the trainer lets a response have."""
        return len(self.played.response_ids) + (not self.is_cut_off)

    @property
    def finish_reason(self):
        return "length" if self.is_cut_off else "stop"

    @property
    def row(self):
        return {"prompt": PROMPT, "response": self.turns, "tools": self.tools, "answer": self.answer}

    @property
    def bare_text(self):
        """The response as TRL and verl decode it."""
        return self.tokenizer.decode(self.played.response_ids, skip_special_tokens=True)

    @property
    def turn_ids(self):
        runs = groupby(zip(self.played.response_ids, self.played.mask, strict=True), lambda pair: pair[1])
        return [[token for token, _ in run] for is_own, run in runs if is_own]


def said(text, thought=None, **more):
    return {"role": "assistant", "content": text, **({"reasoning_content": thought} if thought else {}), **more}


BOX = "\\boxed{42}"
# The turns, the tools, and what `math` should give.
STORIES = {
    "right": ([said(f"It is {BOX}", "Maybe \\boxed{41}")], None, 1),
    "wrong": ([said("No idea", f"Maybe {BOX}")], None, 0),
    "cut off": ([said("", f"Maybe {BOX} but")], None, 0),
    "gives up after a tool": (
        [said("", "Ask", tool_calls=[CALL]), {"role": "tool", "name": "find", "content": BOX}, said("No idea", "Hm")],
        [TOOL],
        0,
    ),
}


@cache
def case_of(family, story):
    return Case(family, *STORIES[story][:2])


@contextmanager
def beside_stand_ins(adapter, modules):
    """Import an adapter as if its trainer were installed, with these attributes in these modules."""
    name = f"mindspeed_reward.adapters.{adapter}"
    sys.modules.update({module: MagicMock(**attributes) for module, attributes in modules.items()})
    try:
        yield import_module(name)
    finally:
        for module in (name, *modules):
            sys.modules.pop(module, None)


class Base:
    def __init__(self, *given, **named):
        self.tokenizer = given[-1] if given else None
        self.rank_info = MagicMock()

    def data_extract_prompt_fn(self, row):
        return row["messages"]


class Trainer:
    """What TRL's trainers show of themselves."""

    def __init__(self, case):
        self.processing_class, self.tools, self.state = case.tokenizer, case.tools, Namespace(global_step=0)
        self.args = Namespace(chat_template_kwargs=FAMILIES[case.family].options, max_completion_length=case.limit)

    def log_metric(self, name, value):
        pass


def by_trl(case, place):
    trainer = Trainer(case)
    completion = [*case.turns[:-1], said(case.tokenizer.decode(case.turn_ids[-1], skip_special_tokens=True))]
    columns = {"answer": [case.answer], "completion_ids": [case.played.response_ids]}
    reward = trl_reward(place.path)
    return reward([PROMPT], [completion], trainer_state=trainer.state, log_metric=trainer.log_metric, **columns)[0]


def swift_module():
    return beside_stand_ins("swift", {"swift": {}, "swift.rewards": {"ORM": Base, "orms": {}}})


def by_swift(case, place):
    """A turn's text keeps its control tokens but the last, after whatever the template opened."""
    family, sampled, messages = FAMILIES[case.family], iter(case.turn_ids), list(PROMPT)
    for turn in case.turns:
        if turn["role"] == "assistant":
            ids = next(sampled)
            is_opened = family.opens_thinking and (case.family, messages[-1]["role"]) != ("deepseek", "tool")
            turn = said(family.thought[0] * is_opened + case.tokenizer.decode(ids if case.is_cut_off else ids[:-1]))
        messages.append(turn)
    columns = {"solution": [case.answer], "tools": [case.tools], "response_token_ids": [case.turn_ids]}
    columns |= {"finish_reason": [case.finish_reason], "chat_template_kwargs": [family.options]}
    with swift_module() as swift:
        reward = swift.MindSpeedReward(Namespace(model_dir=str(place.policy)))
    return reward([messages[-1]["content"]], messages=[messages], **columns)[0]


def verl_row(case, **fields):
    prompt, response = case.played[:2]
    padded = {"prompts": [0, 0, *prompt], "responses": [*response, 0]}
    padded["attention_mask"] = [0, 0, *[1] * len(prompt + response), 0]
    fields |= {"raw_prompt": np.array(PROMPT), "reward_model": {"ground_truth": case.answer}, "data_source": "sums"}
    fields |= {"extra_info": {"tools": case.tools}}
    return {name: torch.tensor(ids) for name, ids in padded.items()}, {"__num_turns__": len(case.turns) + 1, **fields}


def verl_config(case):
    return {"actor_rollout_ref": {"rollout": {"response_length": case.limit}}}


def by_verls_manager(case, place):
    return asyncio.run(VerlJob(verl_config(case), case.tokenizer).score(*verl_row(case)))["score"]


class VerlsOwnManager:
    """As verl's `dapo` manager, which passes neither the tokens nor the count of turns."""

    def __init__(self, case, compute_score):
        self.config, self.tokenizer, self.compute_score = verl_config(case), case.tokenizer, compute_score

    async def run_single(self, case, **extra_info):
        tensors, fields = verl_row(case)
        data_item = Namespace(batch=tensors, non_tensor_batch=fields)
        text, extra_info = case.bare_text, data_item.non_tensor_batch["extra_info"] | extra_info
        if asyncio.iscoroutinefunction(self.compute_score):
            return await self.compute_score("sums", text, "42", extra_info)
        return await asyncio.to_thread(lambda: self.compute_score("sums", text, "42", extra_info))


def by_verls_function(case, place):
    return asyncio.run(VerlsOwnManager(case, verl.acompute_score).run_single(case))["score"]


def openrlhf_body(case):
    prompt, response = case.played.prompt_text, case.played.response_text
    return {"query": [prompt + response], "prompts": [prompt], "labels": [case.answer]}


def by_openrlhf(case, place):
    return openrlhf.reward_func(*openrlhf_body(case).values())["rewards"][0]


def slime_sample(case, **changes):
    played = case.played
    fields = {"prompt": played.prompt_text, "response": played.response_text, "label": case.answer, "metadata": {}}
    fields |= {"tokens": played.prompt_ids + played.response_ids, "response_length": len(played.response_ids)}
    fields |= {"index": 3, "group_index": 1, "multimodal_inputs": None, "loss_mask": played.mask, "reward": None}
    fields["status"] = Namespace(value="truncated" if case.is_cut_off else "completed")
    return Namespace(**fields | changes)


def by_slime(case, place):
    return asyncio.run(slime.reward(Namespace(hf_checkpoint=str(place.policy)), slime_sample(case)))


def by_areal(case, place):
    context = Namespace(get=lambda: Namespace(is_eval=False))
    modules = {"areal": {}, "areal.infra": {"workflow_context": context}, "areal.workflow.rlvr": {"RLVRWorkflow": Base}}
    with beside_stand_ins("areal", modules) as areal:
        workflow = areal.RewardWorkflow(None, case.tokenizer)
    tokens = {"input_tokens": case.played.prompt_ids, "output_tokens": case.played.response_ids}
    response = Namespace(**tokens, output_versions=[0], stop_reason=case.finish_reason)
    row = {"messages": PROMPT, "answer": case.answer, "tools": case.tools}
    return asyncio.run(workflow._compute_rewards(response, "", row))


def by_roll(case, place):
    modules = {
        "roll.distributed.executor.worker": {"Worker": Base},
        "roll.distributed.scheduler.decorator": {"register": lambda **_: lambda method: method},
        "roll.distributed.scheduler.protocol": {"DataProto.from_dict": lambda tensors: tensors},
        "roll.models.model_providers": {"default_tokenizer_provider": lambda model_args: case.tokenizer},
    }
    with beside_stand_ins("roll", modules) as roll:
        worker = roll.RewardWorker(Namespace(model_args=None))
    worker.initialize(Namespace())
    prompt, response = case.played[:2]
    parts = {"input_ids": [*prompt, *response, 0], "responses": [*response, 0]}
    parts["prompt_mask"] = [1] * len(prompt) + [0] * (len(response) + 1)
    parts["response_mask"] = [0] * len(prompt) + [1] * len(response) + [0]
    data = MagicMock(
        batch={name: torch.tensor([values]) for name, values in parts.items()},
        non_tensor_batch={"ground_truth": [case.answer]},
        meta_info={"generation_config": {"max_new_tokens": case.limit}},
    )
    data.__len__.return_value = 1
    return worker.compute_rewards(data)["response_level_rewards"].item()


def flat_turns(case):
    """As verifiers has them: calls with no `function` around them, and arguments as JSON."""
    call = {"id": "c1", "type": "function", "name": "find", "arguments": json.dumps(CALL["function"]["arguments"])}
    changes = {"assistant": {"tool_calls": [call]}, "tool": {"tool_call_id": "c1"}}
    return [turn | changes[turn["role"]] for turn in case.turns[:-1]] + case.turns[-1:]


def by_verifiers(case, place):
    def model(fields):
        return Namespace(model_dump=lambda **_: fields)

    nodes = [Namespace(message=model(turn), sampled=turn["role"] == "assistant") for turn in PROMPT + flat_turns(case)]
    task = Namespace(data=model({"answer": case.answer, "image": "python:3.12", "prompt": "6 x 7?"}))
    tools = [model({"type": "function", **tool["function"]}) for tool in case.tools or ()]
    trace = Namespace(id="t", branches=[Namespace(nodes=nodes)], task=task, tools=tools, record_metrics=dict)
    trace.is_truncated = case.is_cut_off
    return asyncio.run(verifiers.reward(trace))


def by_verify(case, place):
    items = []
    for turn in flat_turns(case):
        if turn["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": "c1", "output": turn["content"]})
            continue
        items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": turn["reasoning_content"]}]})
        if turn["content"]:
            text = {"type": "output_text", "text": turn["content"], "annotations": []}
            items.append({"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [text]})
        items += [call | {"type": "function_call", "call_id": "c1"} for call in turn.get("tool_calls", ())]
    tools = [{"type": "function", **tool["function"], "strict": False} for tool in case.tools or ()]
    response = {"output": items, "incomplete_details": {"reason": "max_output_tokens"} if case.is_cut_off else None}
    body = {"responses_create_params": {"input": PROMPT, "tools": tools}, "response": response}
    return place.post("/verify", body | {"expected_answer": case.answer})["reward"]


def by_score_route(case, place):
    row = case.row | {"finish_reason": case.finish_reason}
    return place.post("/v1/score", {"rows": [row]})["results"][0]["reward"]


def by_score_route_as_tokens(case, place):
    row = {name: getattr(case.played, name) for name in ("prompt_ids", "response_ids")}
    row |= {"response_mask": case.played.mask, "answer": case.answer, "finish_reason": case.finish_reason}
    return place.post("/v1/score", {"rows": [row]})["results"][0]["reward"]


def by_get_reward(case, place):
    return place.post("/get_reward", openrlhf_body(case))["rewards"][0]


def _classified(place, body):
    return place.post("/classify", body | {"use_activation": False})["data"][0]["probs"][0]


def by_classify_messages(case, place):
    return _classified(place, {"messages": PROMPT + case.turns, "tools": case.tools})


def by_classify_text(case, place):
    return _classified(place, {"input": openrlhf_body(case)["query"][0]})


def by_classify_ids(case, place):
    return place.post("/classify", {"input_ids": ids_of(case.tokenizer, *openrlhf_body(case)["query"])})["embedding"][0]
