"""The options that choose the scorers, shared by the commands. Each defaults to None."""

import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mindspeed_reward.errors import ConfigError

if TYPE_CHECKING:
    from mindspeed_reward.pipeline.config import PipelineConfig

logger = logging.getLogger(__name__)

_PARALLEL_FLAGS = ("tp", "pp", "cp", "dp", "ep")
_CHOICES = {
    "dtype": ("auto", "float32", "bfloat16"),
    "device": ("auto", "cpu", "npu", "cuda"),
    "engine": ("auto", "megatron", "transformers"),
    "overlong": ("fail", "truncate"),
}


def _choice(name: str, help: str) -> Any:
    def check(value: str | None) -> str | None:
        if value is not None and value not in _CHOICES[name]:
            raise typer.BadParameter(f"{value!r} is not one of {', '.join(_CHOICES[name])}.")
        return value

    return typer.Option(f"--{name}", metavar="|".join(_CHOICES[name]), callback=check, help=help)


def _count(name: str, help: str) -> Any:
    return typer.Option(f"--{name}", min=1, metavar="N", help=help)


Inputs = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT...", help="Files or folders of JSON Lines, JSON, CSV, TSV or Parquet; - is standard input."
    ),
]
InputsOrRecord = Annotated[
    list[str], typer.Argument(metavar="INPUT...", help="Files or folders of rows, as for score; or a `record` folder.")
]
Config = Annotated[
    Path | None, typer.Option("--config", "-c", metavar="FILE", help="A YAML file that lists the scorers.")
]
Report = Annotated[Path | None, typer.Option("--report", metavar="FILE", help="Also write a report as one HTML page.")]
Json = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]
Model = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help="One reward model, by hub name or folder, in place of -c.")
]
Device = Annotated[str | None, _choice("device", "auto takes an accelerator if there is one.")]
_MODEL_FLAGS = {
    "tp": Annotated[int | None, _count("tp", "Tensor parallel size.")],
    "pp": Annotated[int | None, _count("pp", "Pipeline parallel size.")],
    "cp": Annotated[int | None, _count("cp", "Context parallel size.")],
    "dp": Annotated[int | None, _count("dp", "Data parallel size: copies of the model.")],
    "ep": Annotated[int | None, _count("ep", "Expert parallel size: the replicas, out of dp, that split the experts.")],
    "dtype": Annotated[
        str | None, _choice("dtype", "auto is the checkpoint's own on an accelerator, float32 on a CPU.")
    ],
    "device": Device,
    "engine": Annotated[
        str | None, _choice("engine", "auto is Megatron for the families it supports, else transformers.")
    ],
    "max_length": Annotated[
        int | None, _count("max-length", "The most tokens in a row; by default the model's context.")
    ],
    "overlong": Annotated[
        str | None, _choice("overlong", "A longer row fails (the default), or is cut, keeping its end.")
    ],
    "revision": Annotated[
        str | None, typer.Option("--revision", metavar="REF", help="A branch, tag or commit on the hub.")
    ],
    "trust_remote_code": Annotated[
        bool | None, typer.Option("--trust-remote-code", help="Run the code in the model's folder.")
    ],
}


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags that set up a model. They arrive in its `**flags`."""
    signature = inspect.signature(command)
    own = [parameter for parameter in signature.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD]
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _MODEL_FLAGS.items()
    ]
    command.__signature__ = signature.replace(parameters=own + flags)  # type: ignore[attr-defined]
    command.__annotations__.update(_MODEL_FLAGS)
    return command


def engine_settings(**flags: Any) -> dict[str, Any]:
    """The flags that were given, as the keys of a `model` scorer."""
    given = {name: value for name, value in flags.items() if value is not None}
    parallel = {name: given.pop(name) for name in _PARALLEL_FLAGS if name in given}
    return {**given, "parallel": parallel} if parallel else given


def pipeline_config(config: Path | None, model: str | None, **flags: Any) -> "PipelineConfig":
    """The config that `-c`, or `--model` with its flags, or neither (the demo model) stands for."""
    from mindspeed_reward.pipeline.config import load_config

    if config is not None:
        extra = next((name for name, value in {"model": model, **flags}.items() if value is not None), None)
        if extra:
            key = f"parallel: {{{extra}: {flags[extra]}}}" if extra in _PARALLEL_FLAGS else extra
            raise ConfigError(
                f"--{extra.replace('_', '-')} cannot be used with -c. Set `{key}` on a `model` scorer in {config}."
            )
        return load_config(config)
    if model is None:
        from mindspeed_reward.engine.checkpoints.demo import DEMO_MODEL

        model = DEMO_MODEL
        logger.warning("Using the built-in demo reward model, which is not for training. Choose with --model or -c.")
    return load_config({"scorers": {"model": {"type": "model", "model": model, **engine_settings(**flags)}}})
