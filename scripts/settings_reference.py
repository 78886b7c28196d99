"""Writes docs/settings.md from the settings classes: each key's type and default, and the comment above it."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from mindspeed_reward.engine.settings import EngineSettings, Layout
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.runtime.http_settings import EndpointSettings
from mindspeed_reward.scorers.judge.settings import JudgingSettings
from mindspeed_reward.scorers.registry import BUILT_IN_TYPES, find_scorer
from mindspeed_reward.scorers.settings import ScorerSettings

PAGE = Path(__file__).resolve().parents[1] / "docs" / "settings.md"
INTRODUCTION = """# Settings

This page lists every key of a config. [Configuration](configuration.md) explains how to write one, and
[Scorers](scorers.md) leads to the page for each type. `scripts/settings_reference.py` writes these tables.
"""
# Keys that several types share are listed once.
SHARED = {
    ScorerSettings: "Every scorer",
    EngineSettings: "Networks",
    Layout: "Parallel sizes",
    EndpointSettings: "Servers",
    JudgingSettings: "Judging",
}
_PLAIN_TYPES = {bool: "true or false", int: "integer", float: "number", str: "text", Path: "path"}


def type_names(annotation: Any) -> list[str]:
    """The values that a key takes, in a config's words."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return type_names(parts[0])
    if origin is Literal:
        return [f"`{choice}`" for choice in parts]
    if origin in (Union, UnionType):
        return list(dict.fromkeys(name for part in parts if part is not NoneType for name in type_names(part)))
    kind = origin or annotation
    if kind in _PLAIN_TYPES:
        return [_PLAIN_TYPES[kind]]
    if kind is tuple and ... not in parts:
        return [f"list of {len(parts)}"]
    if kind is not Any and inspect.isclass(kind) and issubclass(kind, Mapping | BaseModel):
        return ["mapping"]
    return ["list" if kind is not Any and inspect.isclass(kind) and issubclass(kind, Sequence) else "any"]


def default_of(settings: type[BaseModel], key: str) -> str:
    field = settings.model_fields[key]
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if default in (None, {}, [], ()) or isinstance(default, BaseModel):
        return "unset"
    shown = json.dumps(default, ensure_ascii=False)
    return f"`{default if re.fullmatch(r'.[a-z_.0-9]+.', shown) and isinstance(default, str) else shown}`"


def meaning_of(settings: type[BaseModel], key: str) -> str:
    """The comment above a key, in the nearest class that has one."""
    for owner in (base for base in settings.__mro__ if key in inspect.get_annotations(base)):
        above = re.search(rf"((?:^ +# .*\n)*)^ +{key}: ", inspect.getsource(owner), re.MULTILINE)[1]
        if text := " ".join(line.strip().removeprefix("# ") for line in above.splitlines()):
            text = re.sub(r"\bNone\b", "unset" if settings.model_fields[key].default is None else "null", text)
            return re.sub(r"(^|\. )unset", r"\1Unset", text)
    raise ValueError(f"{settings.__name__}.{key} needs a comment above it that says what it means.")


def table_row(settings: type[BaseModel], key: str) -> str:
    kinds = ", ".join(type_names(settings.model_fields[key].annotation))
    cells = (f"`{key}`", kinds, default_of(settings, key), meaning_of(settings, key))
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def section(title: str, settings: type[BaseModel]) -> str:
    bases = [base for base in SHARED if issubclass(settings, base) and base is not settings]
    inherited = {table_row(base, key) for base in bases for key in base.model_fields}
    keys = [key for key in settings.model_fields if key != "type" or settings is ScorerSettings]
    rows = [row for key in keys if (row := table_row(settings, key)) not in inherited]
    parts = [f"## {title}"]
    if links := [f"[{SHARED[base]}](#{SHARED[base].lower()})" for base in bases if base is not ScorerSettings]:
        parts.append(f"It {'also ' * bool(rows)}takes the keys under {', '.join(links)}.")
    if rows:
        parts.append("\n".join(["| key | type | default | meaning |", "|---|---|---|---|", *rows]))
    return "\n\n".join(parts) + "\n"


def reference() -> str:
    sections = [section("Top level", PipelineConfig)]
    sections += [section(title, settings) for settings, title in SHARED.items()]
    sections += [section(name, find_scorer(name, Path()).Settings) for name in sorted(BUILT_IN_TYPES)]
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
