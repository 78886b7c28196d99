"""A user's program. It prints what each public call gave, and every flag and config key with its default."""

import asyncio
import inspect
import json
import pickle

import typer

import mindspeed_reward
from mindspeed_reward import Pipeline, Reward, RewardError
from mindspeed_reward.adapters import openrlhf, trl_reward, verl
from mindspeed_reward.cli import app

CONFIG = {
    "scorers": {
        "correct": {"type": "math"},
        "short": {"type": "python", "function": "mine.py:shorter", "batch": True, "run_in": "caller", "weight": 0.5},
        "length": {"type": "python", "function": lambda prompt, response, index: len(response) + index},
    }
}
ROW = {"prompt": "6 x 7?", "responses": ["42", "It must be 48, or so I have always believed."], "answer": 42}


def defaults(**settings):
    with Pipeline.from_config({"scorers": {"it": settings}}) as rewards:
        return json.loads(rewards.config.model_dump_json())


def run():
    seen = {}
    with Pipeline.from_config(CONFIG) as rewards:
        seen["score"] = [reward.to_dict() for reward in rewards.score([ROW])]
        seen["ascore"] = [reward.to_dict() for reward in asyncio.run(rewards.ascore([ROW]))]
        futures = [rewards.submit({"prompt": "6 x 7?", "response": text, "answer": 42}) for text in ROW["responses"]]
        group = rewards.finish_group(future.result() for future in futures)
        seen["submit"] = [Reward(**reward.to_dict()).to_dict() for reward in group]
        rewards.sleep()
        rewards.wake()
        seen["metrics"] = {key: value >= 0 if "seconds" in key else value for key, value in rewards.metrics().items()}
        try:
            rewards.score([{"prompt": "p"}])
        except RewardError as error:
            seen["refusal"] = type(error).__name__

    function = pickle.loads(pickle.dumps(trl_reward({"scorers": {"correct": {"type": "math"}}}, name="mine")))
    seen["trl"] = [function.__name__, function(["6 x 7?"] * 2, ROW["responses"], answer=[42, 42], trainer_state=None)]
    function.close()
    returned = verl.compute_score("gsm8k", "\\boxed{42}", "42", {"prompt": "6 x 7?"}, config="math.yaml")
    seen["verl"] = returned | {"extras": json.loads(returned["extras"])}
    seen["openrlhf"] = openrlhf.reward_func(["6 x 7? \\boxed{48}</s>"], ["6 x 7?"], ["42"])

    url = "http://127.0.0.1:1"
    required = {
        **{name: {} for name in ("math", "format", "code", "repetition", "language_ratio")},
        "length": {"target": 5},
        "python": {"function": "os.path:join", "run_in": "caller"},
        "judge": {"base_url": url, "model": "m", "retries": 4, "backoff": 0.5},
        "remote": {"url": url, "retries": 4, "backoff": 0.5},
    }
    seen["keys"] = {name: defaults(type=name, **given) for name, given in required.items()}
    seen["flags"] = {
        name: {flag: str(option.default) for option in command.params for flag in option.opts if flag[0] == "-"}
        for name, command in typer.main.get_command(app).commands.items()
    }
    seen["names"] = dict.fromkeys(mindspeed_reward.__all__, True)
    methods = inspect.getmembers(Pipeline, inspect.isroutine)
    seen["arguments"] = {
        name: dict.fromkeys(inspect.signature(method).parameters, True) for name, method in methods if name[0] != "_"
    }
    return seen


if __name__ == "__main__":
    print(json.dumps(run(), indent=1))
