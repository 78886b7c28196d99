"""OpenRLHF's queries as samples, and rewards as its answer. Shared by `reward_func` and `POST /get_reward`."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from mindspeed_reward.adapters.translation import label_columns, logged_scores, sample_for
from mindspeed_reward.errors import InputError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.words import normalized
from mindspeed_reward.types import Reward

# OpenRLHF decodes with special tokens, and gives us no tokenizer to ask which they are.
_CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s]{1,40}[|｜]>|</s>|<eos>|<end_of_turn>|<turn\|>|\[/INST\]")
_END_TOKEN = re.compile(f"(?:{_CONTROL_TOKEN.pattern})\\s*\\Z")
# A placeholder that a processor replaces with the tokens of an image or a video.
_IMAGE_TOKEN = re.compile(r"<[^<>\s]{0,20}(?:image|img|video|media)[^<>\s]{0,20}>|\[IMG\]", re.IGNORECASE)
_ANCHOR_CHARACTERS = 8
_MAX_ANCHORS = 200


def samples_from_queries(
    queries: Any, prompts: Any, labels: Any, columns: Mapping[str, str], folder: Path | None = Path()
) -> list[Sample]:
    _check_list("query", queries, None)
    prompts = [""] * len(queries) if prompts is None else prompts
    labels = [None] * len(queries) if labels is None else labels
    _check_list("prompts", prompts, len(queries))
    _check_list("labels", labels, len(queries))
    samples = []
    for position, (query, prompt, label) in enumerate(zip(queries, prompts, labels, strict=True)):
        if not isinstance(query, str) or not isinstance(prompt, str):
            raise InputError(f"Row {position}: each query and each prompt must be text.")
        has_images = _IMAGE_TOKEN.search(prompt) is not None
        response = _after_prompt_with_images(query, prompt) if has_images else None
        if response is None:
            response = _after_prompt(query, prompt)
        if response is None:
            raise InputError(f"Row {position}: the query must be its prompt followed by the response, and is not.")
        written = _END_TOKEN.sub("", response)
        known: dict[str, Any] = {"group_is_whole": False, "templated": query}
        if written != response:
            known["finish_reason"] = "stop"
        elif _CONTROL_TOKEN.search(prompt):  # OpenRLHF keeps the end token of a response that has one
            known["finish_reason"] = "length"
        if has_images and not query.startswith(prompt):
            known |= {"templated": None, "context_error": "this row has an image, and OpenRLHF does not send it"}
        samples.append(sample_for(prompt, written, label_columns(label), position, columns, folder=folder, **known))
    return samples


def _check_list(name: str, values: Any, length: int | None) -> None:
    if not isinstance(values, list | tuple):
        raise InputError(f"`{name}` must be a list, with one entry for each response.")
    if length is not None and len(values) != length:
        raise InputError(f"`{name}` has {len(values)} entries and `query` has {length}. Give one for each query.")


def _after_prompt(query: str, prompt: str) -> str | None:
    """The response in a query. A tokenizer may have normalised the prompt, respaced it or cut off its start."""
    if query.startswith(prompt):
        return query[len(prompt) :]
    dense_query = "".join(query.split())
    for form in (prompt, normalized("NFC", prompt), normalized("NFKC", prompt)):
        if length := _overlap("".join(form.split()), dense_query):
            last = next(islice(re.finditer(r"\S", query), length - 1, None))
            return query[last.end() :].removeprefix(prompt[len(prompt.rstrip()) :])
    return None


def _after_prompt_with_images(query: str, prompt: str) -> str | None:
    """The response in a query whose image tokens were expanded. The prompt's text stands between them, in order."""
    *earlier, last = _IMAGE_TOKEN.split(prompt)
    position = 0
    for piece in earlier:
        if (position := query.find(piece, position)) < 0:
            return None
        position += len(piece)
    position = query.find(last, position) if last else -1
    return None if position < 0 else query[position + len(last) :]


def _overlap(prompt: str, query: str) -> int:
    """The length of the longest start of `query` that ends `prompt`, or 0."""
    anchor, limit = prompt[-_ANCHOR_CHARACTERS:], len(prompt) + 3
    for _ in range(_MAX_ANCHORS):
        if (start := query.rfind(anchor, 0, limit)) < 0:
            break
        end = start + len(anchor)
        if prompt.endswith(query[:end].lstrip("\ufffd")):  # a cut can fall inside a character
            return end
        limit = end - 1
    return 0


def answer_for(rewards: Sequence[Reward], config: PipelineConfig) -> dict[str, Any]:
    numbers = [require_number(reward, config.on_skip) for reward in rewards]
    logs = [logged_scores(reward) for reward in rewards]
    extra_logs = {key: [log[key] for log in logs] for key in (logs[0] if logs else ())}
    return {"rewards": numbers, "scores": numbers, "extra_logs": extra_logs}
