"""A user's program, which streams a group's responses and records them."""

import json

from mindspeed_reward import Pipeline

config = {
    "scorers": {
        "correct": {"type": "math"},
        "short": {"type": "length", "max_length": 6, "buffer": 5, "normalize": "group"},
    },
    "reward": "correct * (1 + 0.1 * short)",
    "record": "new-record",
}
with Pipeline.from_config(config) as rewards:
    texts = ("42", "It must be 48", "So we get 42")
    futures = [rewards.submit({"prompt": "6 x 7?", "response": text, "answer": 42}) for text in texts]
    results = rewards.finish_group(future.result() for future in futures)
    metrics = {name: value for name, value in rewards.metrics().items() if not name.startswith("seconds")}
print(json.dumps({"results": [result.to_dict() for result in results], "metrics": metrics}, indent=1))
