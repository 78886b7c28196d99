"""One rollout, in the shape in which each trainer sends it. The trainers' base classes are stand-ins."""

import asyncio
import json
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace as Namespace
from unittest.mock import MagicMock

import numpy as np
import torch

from mindspeed_reward.adapters import openrlhf, slime, verifiers, verl
from mindspeed_reward.adapters.verl_job import VerlJob
from tests.chat_templates import ids_of, rendered, tokenizer_for

FAMILY, STOP = "qwen2_5", "<|im_end|>"
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": SCHEMA}}
CALL = {"type": "function", "function": {"name": "find", "arguments": {"q": "six"}}}


@dataclass
class Case:
    turns: list
    tools: list | None = None
    stop: str = STOP
    answer = "42"

    @property
    def prompt(self):
        return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "6 x 7?"}]

    @property
    def row(self):
        return {"prompt": self.prompt, "response": self.turns, "tools": self.tools, "answer": self.answer}

    @property
    def whole_text(self):
        return rendered(tokenizer_for(FAMILY), self.prompt + self.turns, tools=self.tools)

    @property
    def texts(self):
        prompt = rendered(tokenizer_for(FAMILY), self.prompt, ask=True, tools=self.tools)
        return prompt, self.whole_text[len(prompt) :].removesuffix(STOP + "\n") + self.stop

    @property
    def ids(self):
        return [ids_of(tokenizer_for(FAMILY), text) for text in self.texts]

    @property
    def verls_count(self):
        return len(self.turns) + 1


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


CASES = {
    "single turn": Case([said("It is 42")]),
    "cut off": Case([said("Let me see, six ti")], stop=""),
    "tools": Case([said("Looking.", tool_calls=[CALL]), {"role": "tool", "content": "41 " * 9}, said("So 42")], [TOOL]),
}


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
        self.tokenizer, self.worker_config, self.rank_info = (
            tokenizer_for(FAMILY),
            named.get("worker_config"),
            MagicMock(),
        )

    def data_extract_prompt_fn(self, row):
        return row["messages"]


def by_trl(case, place):
    columns = {"answer": [case.answer], "tools": [case.tools], "completion_ids": [case.ids[1]]}
    return place.trl(prompts=[case.prompt], completions=[case.turns], **columns)[0]


def swift_messages(case):
    """Each of the policy's turns is what it wrote, calls included, and all but the last are token ids."""
    sampled = [ids_of(tokenizer_for(FAMILY), text + STOP) for text in case.texts[1].split(STOP)[:1]]
    first = said(sampled[0]) if len(case.turns) > 1 else case.turns[0]
    return [*case.prompt, first, *case.turns[1:]]


def by_swift(case, place):
    with beside_stand_ins("swift", {"swift": {}, "swift.rewards": {"ORM": Base, "orms": {}}}) as swift:
        reward, messages = swift.MindSpeedReward(Namespace(model_dir=str(place.model))), swift_messages(case)
    try:
        return reward([messages[-1]["content"]], messages=[messages], solution=[case.answer], tools=[case.tools])[0]
    finally:
        reward._connection.close()


def verl_row(case, **fields):
    prompt, response = case.ids
    padded = {"prompts": [0, 0, *prompt], "responses": [*response, 0]}
    padded["attention_mask"] = [0, 0, *[1] * len(prompt + response), 0]
    fields |= {
        "raw_prompt": np.array(case.prompt),
        "reward_model": {"ground_truth": case.answer},
        "data_source": "sums",
    }
    return {name: torch.tensor(ids) for name, ids in padded.items()}, {"__num_turns__": case.verls_count, **fields}


def by_verls_manager(case, place):
    return asyncio.run(VerlJob({}, tokenizer_for(FAMILY)).score(*verl_row(case)))["score"]


def by_verls_function(case, place):
    text = tokenizer_for(FAMILY).decode(case.ids[1], skip_special_tokens=True)
    extra_info = {"prompt": case.prompt, "tools": case.tools, "num_turns": case.verls_count}
    return asyncio.run(verl.acompute_score("sums", text, case.answer, extra_info))["score"]


def by_openrlhf(case, place):
    return openrlhf.reward_func(["".join(case.texts)], [case.texts[0]], [case.answer])["rewards"][0]


def slime_fields(case):
    prompt, response = case.ids
    fields = {"prompt": case.texts[0], "response": case.texts[1], "tokens": prompt + response, "label": case.answer}
    return fields | {"response_length": len(response), "index": 3, "group_index": 1, "metadata": {}}


def by_slime(case, place):
    sample = Namespace(**slime_fields(case), multimodal_inputs=None, loss_mask=None)
    return asyncio.run(slime.reward(Namespace(hf_checkpoint=str(place.model)), sample))


def by_areal(case, place):
    context = Namespace(get=lambda: Namespace(is_eval=False))
    modules = {"areal": {}, "areal.infra": {"workflow_context": context}, "areal.workflow.rlvr": {"RLVRWorkflow": Base}}
    with beside_stand_ins("areal", modules) as areal:
        workflow = areal.RewardWorkflow(None, None)
    response = Namespace(input_tokens=case.ids[0], output_tokens=case.ids[1], output_versions=[0])
    return asyncio.run(workflow._compute_rewards(response, "", {"messages": case.prompt, "answer": case.answer}))


def roll_tensors(case):
    prompt, response = case.ids
    parts = {"input_ids": [*prompt, *response, 0], "responses": [*response, 0]}
    parts["prompt_mask"] = [1] * len(prompt) + [0] * (len(response) + 1)
    parts["response_mask"] = [0] * len(prompt) + [1] * len(response) + [0]
    return {name: torch.tensor([values]) for name, values in parts.items()}


def by_roll(case, place):
    modules = {
        "roll.distributed.executor.worker": {"Worker": Base},
        "roll.distributed.scheduler.decorator": {"register": lambda **_: lambda method: method},
        "roll.distributed.scheduler.protocol": {"DataProto.from_dict": lambda tensors: tensors},
        "roll.models.model_providers": {"default_tokenizer_provider": lambda model_args: tokenizer_for(FAMILY)},
    }
    with beside_stand_ins("roll", modules) as roll:
        worker = roll.RewardWorker(Namespace(model_args=None))
    worker.initialize(Namespace())
    data = MagicMock(batch=roll_tensors(case), non_tensor_batch={"ground_truth": [case.answer]}, meta_info={})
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

    nodes = [
        Namespace(message=model(turn), sampled=turn["role"] == "assistant") for turn in case.prompt + flat_turns(case)
    ]
    task = Namespace(data=model({"answer": case.answer, "image": "python:3.12", "prompt": "6 x 7?"}))
    tools = [model({"type": "function", **tool["function"]}) for tool in case.tools or ()]
    trace = Namespace(id="t", branches=[Namespace(nodes=nodes)], task=task, tools=tools, record_metrics=dict)
    return asyncio.run(verifiers.reward(trace))


def gym_body(case):
    items = []
    for turn in flat_turns(case):
        if turn["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": "c1", "output": turn["content"]})
            continue
        text = {"type": "output_text", "text": turn["content"], "annotations": []}
        items.append({"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [text]})
        items += [call | {"type": "function_call", "call_id": "c1"} for call in turn.get("tool_calls", ())]
    tools = [{"type": "function", **tool["function"], "strict": False} for tool in case.tools or ()]
    request = {"input": case.prompt, "tools": tools}
    return {"responses_create_params": request, "response": {"output": items}, "expected_answer": case.answer}


def by_verify(case, place):
    return place.post("/verify", gym_body(case))["reward"]


def by_score_route(case, place):
    return place.post("/v1/score", {"rows": [case.row]})["results"][0]["reward"]


def by_get_reward(case, place):
    body = {"query": ["".join(case.texts)], "prompts": [case.texts[0]], "labels": [case.answer]}
    return place.post("/get_reward", body)["rewards"][0]


def by_classify_messages(case, place):
    return place.post("/classify", {"messages": case.prompt + case.turns, "tools": case.tools})["data"][0]["probs"][0]


def by_classify_text(case, place):
    return place.post("/classify", {"input": case.whole_text})["data"][0]["probs"][0]


def by_classify_ids(case, place):
    return place.post("/classify", {"input_ids": ids_of(tokenizer_for(FAMILY), case.whole_text)})["embedding"][0]
