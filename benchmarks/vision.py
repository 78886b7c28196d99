"""Eight responses to one picture: ours against transformers, from rows to scores.

    python -m benchmarks.vision PICTURE

The exit status is 1 if our scores are not within 1e-4.
"""

import argparse
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers

from mindspeed_reward import Pipeline
from mindspeed_reward.engine.checkpoints.hub import locate_model
from mindspeed_reward.jobs.fit.classifier import save_classifier

QUESTION = "Describe this picture, and say what matters most in it."
SUBJECTS = ("a chart", "a street", "two cats", "a page of text", "a map", "a kitchen", "a bridge", "a crowd")
RESPONSES = [
    f"The picture shows {subject}. What matters most is near the middle, where the colours are strongest, and the "
    "rest is background. Nothing in it tells when or where it was made."
    for subject in SUBJECTS
]


@torch.inference_mode()
def transformers_scores(folder: Path, picture: PIL.Image.Image, head: np.ndarray) -> tuple[float, list[float]]:
    """One row at a time."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    model(input_ids=torch.ones(1, 8, dtype=torch.long))
    started, scores = time.perf_counter(), []
    for response in RESPONSES:
        turns = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]},
            {"role": "assistant", "content": [{"type": "text", "text": response}]},
        ]
        inputs = processor(text=processor.apply_chat_template(turns), images=[picture], return_tensors="pt")
        scores.append(float(model(**inputs, use_cache=False).last_hidden_state[0, -1].numpy() @ head))
    return time.perf_counter() - started, scores


def our_scores(folder: Path, picture: PIL.Image.Image) -> tuple[float, list[float | None]]:
    config = {"scorers": {"model": {"type": "model", "model": str(folder), "device": "cpu"}}}
    with closing(Pipeline.from_config(config)) as pipeline:
        started = time.perf_counter()
        results = pipeline.score([{"prompt": QUESTION, "response": text, "images": [picture]} for text in RESPONSES])
        return time.perf_counter() - started, [result.reward for result in results]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="it gets a seeded head")
    parser.add_argument("--longest-edge", type=int, help="scale pictures to this, in place of the processor's own")
    arguments = parser.parse_args()
    backbone, picture = locate_model(arguments.model), PIL.Image.open(arguments.picture).convert("RGB")
    width = transformers.AutoConfig.from_pretrained(backbone).get_text_config().hidden_size
    head = (np.random.default_rng(0).standard_normal(width) / width**0.5).astype(np.float32)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_classifier(backbone, head, folder)
        if arguments.longest_edge:
            processor = transformers.AutoProcessor.from_pretrained(folder)
            processor.image_processor.size = {"longest_edge": arguments.longest_edge}
            processor.save_pretrained(folder)
        ours, found = our_scores(folder, picture)
        theirs, expected = transformers_scores(folder, picture, head)
    error = np.abs(np.array(found, float) - expected).max()
    print(f"ours {ours:.1f} s, transformers {theirs:.1f} s: {theirs / ours:.2f} times as fast, within {error:.1e}")
    return int(not error <= 1e-4)


if __name__ == "__main__":
    sys.exit(main())
