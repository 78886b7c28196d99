"""Run MindSpeed-RL's training scripts for two steps under the launcher, and check the rewards and the order of events.

    pip install hydra-core codetiming datasets
    python -m scripts.check_mindspeed_rl /path/to/MindSpeed-RL [JOB ...]

It needs no NPU, and leaves the checkout as it is. Ray runs as two private nodes on this machine.
"""

import argparse
import copy
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
import torch
import transformers

from mindspeed_reward.runtime.ray_connection import private_node_environment
from scripts.check_mindspeed_rl import events
from scripts.check_mindspeed_rl.checkout import copy_for_cpu
from scripts.check_mindspeed_rl.jobs import JOBS, PROMPTS, SMALL, STEPS, Job, Row
from scripts.check_mindspeed_rl.rollouts import QUESTIONS, SAMPLES, Question, responses_to
from tests.chat_templates import policy_tokenizer, tokenizer_for
from tests.tiny_models import save_tiny_model
from tests.workers.nodes import two_nodes

TOLERANCE = 1e-4
_SECONDS_FOR_A_JOB = 900
_SYSTEM_PROMPTS = {"qwen": "You are a helpful assistant."}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="a MindSpeed-RL checkout")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"some of {', '.join(JOBS)}; by default all")
    arguments = parser.parse_args()
    if not (arguments.checkout / "mindspeed_rl").is_dir():
        parser.error(f"{arguments.checkout} has no mindspeed_rl folder.")
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}. The jobs are {', '.join(JOBS)}.")
    jobs = {name: JOBS[name] for name in arguments.jobs or JOBS}

    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        set_environment(folder)
        copy_for_cpu(arguments.checkout, folder)
        save_models(folder)
        for template in sorted({job.template for job in jobs.values()}):
            preprocess(folder, template)
        os.chdir(folder)  # their configs' paths are relative, and Ray's workers start in their node's folder
        # Their docks ask for 10 CPUs each, and their actor groups for 8 a rank.
        with two_nodes(cpus=40):
            for name, job in jobs.items():
                print(f"{name}: cli/{job.script} --config-name {job.config_name}", flush=True)
                faults = check(job, folder, train(job, folder))
                print("".join(f"  FAILED: {fault}\n" for fault in faults), end="", flush=True)
                failed += [name] if faults else []
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


def set_environment(folder: Path) -> None:
    """For every process that is started from here on."""
    os.environ.pop("RAY_ADDRESS", None)
    search_path = [str(Path(__file__).resolve().parents[2]), str(folder), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    os.environ[events.VARIABLE] = str(folder / "events.jsonl")
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")


def save_models(folder: Path) -> None:
    """The policy has Qwen2.5's markers and template. The teacher shares them, and the reward model does not."""
    tokenizer = copy.deepcopy(policy_tokenizer("qwen3"))
    tokenizer.chat_template = tokenizer_for("qwen2_5").chat_template
    tokenizer.save_pretrained(folder / "policy")
    save_tiny_model(folder / "reward-model", num_hidden_layers=2)
    save_tiny_model(folder / "teacher", causal=True, num_hidden_layers=2)
    tokenizer.save_pretrained(folder / "teacher")


def preprocess(folder: Path, template: str) -> None:
    """Their preprocessor tokenizes the questions under one of its templates, and their labels and categories too."""
    rows = [{"problem": q.text, "answer": str(q.answer), "categories": str(q.category)} for q in QUESTIONS]
    (folder / "questions.json").write_text(json.dumps(rows))
    (folder / template).mkdir()
    overrides = {
        "input": "./questions.json",
        "tokenizer_name_or_path": "./policy",
        "output_prefix": f"./{template}/data",
        "prompt_type": template,
        "dataset_additional_keys": "[labels,categories]",
        "cache_dir": "./cache",
        "workers": 1,
    }
    run(folder, ["cli/preprocess_data.py", "deepscaler"], overrides)


def train(job: Job, folder: Path) -> list[dict[str, Any]]:
    """Run the job as a user would, and return its events."""
    log = Path(os.environ[events.VARIABLE])
    log.write_text("")
    (folder / "reward.yaml").write_text(json.dumps(job.reward_config))
    paths = {
        "megatron_training.tokenizer_name_or_path": "./policy",
        "megatron_training.data_path": f"./{job.template}/data",
    }
    launch = ["-m", "mindspeed_reward", "launch", "-c", "reward.yaml"]
    command = [*launch, f"cli/{job.script}", "--config-name", job.config_name]
    with private_node_environment(str(folder)):  # so that their `ray.init` keeps to loopback too
        run(folder, command, SMALL | paths | job.overrides, RAY_ADDRESS=ray.get_runtime_context().gcs_address)
    return events.read_events(log)


def run(folder: Path, command: list[str], overrides: Mapping[str, Any], **variables: str) -> None:
    """Run Python with Hydra's overrides. If it fails, exit with its output."""
    command = [sys.executable, *command, *(f"++{key}={value}" for key, value in overrides.items())]
    output = folder / "output.log"
    with output.open("w") as file:
        try:
            options = {"stdout": file, "stderr": file, "timeout": _SECONDS_FOR_A_JOB}
            subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, **options)
        except subprocess.SubprocessError as error:
            sys.exit(f"{output.read_text()}\n{error}")


def check(job: Job, folder: Path, logged: list[dict[str, Any]]) -> list[str]:
    """Print what happened, and return what was wrong."""
    steps = [event["cells"] for event in logged if event["name"] == "trained on"]
    cells = {name: [cell for step in steps for cell in step[name]] for name in steps[0]}
    rows = rows_of(job, folder, cells)
    faults = []
    if len(rows) != STEPS * PROMPTS * SAMPLES:
        faults.append(f"the policy trained on {len(rows)} rows")
    if job.filters and any(row.question.is_too_hard for row in rows):
        faults.append("the filter kept a group with no right answer")

    differences = {"rewards": ([[job.right_reward(row, folder)] for row in rows], cells["rm_scores"])}
    if job.has_teacher:
        differences["log-probabilities"] = (teacher_logprobs(folder, rows), cells["ref_log_prob"])
    for name, (expected, found) in differences.items():
        pairs = [pair for cell in zip(expected, found, strict=True) for pair in zip(*cell, strict=True)]
        largest = max(abs(one - other) for one, other in pairs)
        print(f"  {len(pairs)} {name}, with a largest error of {largest:.0e}")
        if not largest < TOLERANCE:
            faults.append(f"the {name} are wrong")

    moments = events.timeline(logged)
    print("  on the device:", " > ".join(" + ".join(moment) for moment in moments))
    with_model = [moment for moment in moments if events.MODEL in moment]
    if job.takes_turns and len(with_model) < STEPS:
        faults.append("the model was not seen to wake at each step")
    if overlaps := sorted({name for moment in with_model for name in moment if name in events.POLICY_WORK}):
        faults.append(f"the model was awake during: {', '.join(overlaps)}")
    return faults


def rows_of(job: Job, folder: Path, cells: Mapping[str, list[Any]]) -> list[Row]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "policy")
    rows = []
    for index, (prompt_ids, response_ids) in enumerate(zip(cells["prompts"], cells["responses"], strict=True)):
        question = Question.in_prompt(tokenizer.decode(prompt_ids))
        response = responses_to(question, job.has_tools)[index % SAMPLES]
        rows.append(Row(question, response, prompt_ids, response_ids, _SYSTEM_PROMPTS.get(job.template)))
    return rows


@torch.no_grad()
def teacher_logprobs(folder: Path, rows: list[Row]) -> list[list[float]]:
    """From transformers: one for each token of each response."""
    teacher = transformers.AutoModelForCausalLM.from_pretrained(folder / "teacher")
    found = []
    for row in rows:
        logits = teacher(torch.tensor([[*row.prompt_ids, *row.response_ids]])).logits[0, len(row.prompt_ids) - 1 : -1]
        found.append(logits.log_softmax(-1).gather(1, torch.tensor(row.response_ids)[:, None])[:, 0].tolist())
    return found


if __name__ == "__main__":
    main()
