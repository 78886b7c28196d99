"""On-policy distillation on a laptop: SmolLM2-135M learns from its 360M sibling, which we serve as the teacher.

It needs `pip install trl`, and downloads 1 GB.

mindspeed-reward serve --teacher HuggingFaceTB/SmolLM2-360M-Instruct --port 8000 &
python examples/distill.py --teacher-url http://127.0.0.1:8000
"""

import argparse
import random
from statistics import fmean

import trl.generation.vllm_client
from datasets import Dataset
from trl.experimental.server_distillation import ServerDistillationConfig, ServerDistillationTrainer

# TRL's client refuses to start without vLLM, which it needs only to send weights to a student's server.
trl.generation.vllm_client.is_vllm_available = lambda: True


def questions(count: int) -> Dataset:
    draw = random.Random(0)
    rows = []
    for _ in range(count):
        first, second = draw.randint(2, 30), draw.randint(2, 30)
        question = {"role": "user", "content": f"Ann has {first} apples and buys {second} more. How many now?"}
        rows.append({"prompt": [question]})
    return Dataset.from_list(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher-url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="distill-run")
    options = parser.parse_args()

    settings = ServerDistillationConfig(
        teacher_model_server_url=options.teacher_url,
        beta=0.0,  # the forward KL divergence,
        loss_top_k=16,  # over the teacher's 16 likeliest tokens
        output_dir=options.output,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        max_completion_length=24,
        learning_rate=3e-5,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        report_to="none",
        save_strategy="no",
    )
    trainer = ServerDistillationTrainer(model=options.student, args=settings, train_dataset=questions(1000))
    trainer.train()
    divergences = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    quarter = max(1, len(divergences) // 4)
    first, last = fmean(divergences[:quarter]), fmean(divergences[-quarter:])
    print(f"The divergence was {first:.3f} over the first {quarter} steps, and {last:.3f} over the last {quarter}.")


if __name__ == "__main__":
    main()
