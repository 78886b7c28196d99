"""What a policy had before it beside the text: tools and images. Text rules need neither, so faults here are noted."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mindspeed_reward.errors import InputError
from mindspeed_reward.rows.cells import parse_collection
from mindspeed_reward.rows.content import describe, without_nulls
from mindspeed_reward.rows.groups import subgroup_key
from mindspeed_reward.rows.media import Media, read_media
from mindspeed_reward.rows.plain_json import json_safe
from mindspeed_reward.sample import Sample


def with_context(sample: Sample, folder: Path | None, sibling: Sample | None = None) -> Sample:
    """The sample with its tools and images, in a group that they and its trainer's step divide.

    `sibling` is an earlier response of the same row, whose tools and images are not read again.
    """
    given_tools, error = sample.columns.get("tools"), None
    try:
        tools = sibling.tools if sibling and not sibling.context_error else _read_tools(given_tools)
    except InputError as problem:
        tools, error = None, str(problem)
    media = read_media(sample, folder, sibling.images if sibling else ())
    step = json_safe(sample.columns.get("step", sample.columns.get("global_step")))
    if tools is None and error is None and step is None and media == Media():
        return sample
    key = sample.group_key
    if sample.group is None and (tools or error or media.of_prompt or step is not None):
        key = subgroup_key(key, json_safe(given_tools) if error else tools, media.of_prompt, step)
    return replace(sample, group_key=key, tools=tools, images=media.images, context_error=error or media.error)


def _read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = json_safe(value)
    if isinstance(tools, str):
        tools = parse_collection(tools) if tools.strip() not in ("", "null") else []
    elif tools is None:
        return None
    if isinstance(tools, list):
        tools = [parse_collection(tool) if isinstance(tool, str) else tool for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"`tools` must be a list of JSON schemas, but it is {describe(value)}")
    return (without_nulls(tools) if _is_padded(tools) else tools) or None


def _is_padded(value: Any) -> bool:
    """A table gives every tool the parameters of every other, as nulls. No schema has a null there of its own."""
    if isinstance(value, list):
        return any(map(_is_padded, value))
    if not isinstance(value, dict):
        return False
    properties = value.get("properties")
    if isinstance(properties, dict) and None in properties.values():
        return True
    return any(map(_is_padded, value.values()))
