"""One log that every process of a job appends to, so that its lines are in the order in which things happened."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

VARIABLE = "CHECK_EVENTS"

MODEL = "model"
# What the policy does with the device. Under DAPO's filter, vLLM also holds its memory between rounds.
POLICY_WORK = ("generate", "reference", "log-probs", "values", "update critic", "update")
VLLM_HELD = "vLLM held"


def note(name: str, **details: Any) -> None:
    with open(os.environ[VARIABLE], "ab", buffering=0) as file:
        file.write(json.dumps({"name": name, **details}).encode() + b"\n")


@contextmanager
def noting(name: str) -> Iterator[None]:
    note(name, on=True)
    yield
    note(name, on=False)


def read_events(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def timeline(events: list[dict[str, Any]]) -> list[list[str]]:
    """Who is on the device, each time that someone joins it."""
    on_device: list[str] = []
    moments = []
    for event in events:
        name = event["name"]
        if event.get("on") is True and name not in on_device:
            on_device.append(name)
            moments.append(list(on_device))
        elif event.get("on") is False and name in on_device:
            on_device.remove(name)
    return moments
