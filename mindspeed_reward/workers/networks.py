"""The two ways in which a RewardWorker joins its world and gets a network: ours, and the orchestrator's."""

import copy
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindspeed_reward.engine.checkpoints.base import Checkpoint
from mindspeed_reward.engine.checkpoints.choice import checkpoint_for_megatron
from mindspeed_reward.engine.checkpoints.hub import locate_model
from mindspeed_reward.engine.checkpoints.megatron import is_megatron_checkpoint
from mindspeed_reward.engine.checkpoints.megatron_arguments import shape_from_arguments, stage_layers_from_arguments
from mindspeed_reward.engine.devices import open_device
from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.engine.interface import Engine, Task
from mindspeed_reward.engine.networks.orchestrated.batches import BatchRules
from mindspeed_reward.engine.networks.orchestrated.choosing import orchestrated_engine
from mindspeed_reward.engine.parallel import Place, current_place, join_world
from mindspeed_reward.engine.replica import build_replica
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import ModelError
from mindspeed_reward.model_folders import read_json
from mindspeed_reward.scorers.neural.trial_inputs import FolderTrialInputs
from mindspeed_reward.tokens.loading import load_tokenizer, model_tokenizer
from mindspeed_reward.workers.placement import Placement
from mindspeed_reward.workers.plan import WorkerPlan, checkpoint_path

_DEFAULT_ROTARY_BASE = 10_000


@dataclass(frozen=True)
class World:
    """A rank that has joined the others, and how it loads its network."""

    device: Device
    place: Place
    # Every rank calls it at once. It gives None where no scorer runs on the worker's network.
    load_engine: Callable[[], Engine | None]
    # Gives the reward model's tokenizer, or None.
    load_tokenizer: Callable[[], Any]


def join_own_world(plan: WorkerPlan, placement: Placement) -> World:
    """Set up the process groups ourselves, for our own network."""
    settings = plan.network or EngineSettings()
    device = open_device(*placement.choose_device(settings.device))
    if device.torch_device.type == "cpu" and settings.threads is None:
        settings = settings.model_copy(update={"threads": max(1, (os.cpu_count() or 1) // placement.world_size)})
    place = Place()
    if placement.world_size > 1:
        place = join_world(
            device, plan.layout, placement.rank, placement.address, placement.port, settings.rank_timeout
        )

    def load_engine() -> Engine | None:
        if plan.network is None:
            return None
        folder = plan.folder
        checkpoint = _checkpoint(folder, plan.megatron_config, settings)
        stage_layers = stage_layers_from_arguments(plan.megatron_config) if checkpoint else None
        trial_inputs = FolderTrialInputs(folder)
        model = checkpoint or folder
        return build_replica(model, settings, Task.REWARD, device, place, stage_layers, trial_inputs=trial_inputs)

    return World(device, place, load_engine, lambda: _tokenizer(plan))


def has_experts(megatron_config: Any, is_own_network: bool, settings: EngineSettings) -> bool:
    """Whether the model has experts that Megatron can split.

    A checkpoint that cannot be opened is refused later, when every rank can hear of it.
    """
    if not is_own_network:
        return bool(getattr(megatron_config, "num_experts", None))
    if settings.engine != "transformers":
        with suppress(ModelError):
            folder = locate_model(checkpoint_path(megatron_config))
            checkpoint = _checkpoint(folder, megatron_config, settings.model_copy(update={"engine": "megatron"}))
            return checkpoint is not None and checkpoint.shape.experts is not None
    return False


def _checkpoint(folder: Path, megatron_config: Any, settings: EngineSettings) -> Checkpoint | None:
    has_shape = is_megatron_checkpoint(folder) and getattr(megatron_config, "num_layers", None)
    return checkpoint_for_megatron(folder, settings, shape_from_arguments(megatron_config) if has_shape else None)


def _tokenizer(plan: WorkerPlan) -> Any:
    trusted = plan.network is not None and plan.network.trust_remote_code
    # The checkpoint's own comes first: the orchestrator's configs inherit the policy's path.
    tokenizer = model_tokenizer(plan.folder, trusted)
    path = getattr(plan.megatron_config, "tokenizer_name_or_path", None)
    return load_tokenizer(path, trusted) if tokenizer is None and path else tokenizer


def join_orchestrators_world(
    plan: WorkerPlan,
    placement: Placement,
    model_provider: Callable[..., Any],
    initialize_func: Callable[..., Any],
    get_megatron_module: Callable[[], Mapping[str, Any]],
) -> World:
    """Let the orchestrator's functions set up the process groups and build the network.

    Neither Megatron nor MindSpeed may be imported before `initialize_func`, which gives them their arguments.
    """
    rules = BatchRules.from_configs(plan.megatron_config, plan.rl_config)
    checkpoint = None if plan.network is None else plan.checkpoint
    if checkpoint is not None:
        check_rotary_base(plan.megatron_config, Path(checkpoint))
    config = copy.deepcopy(plan.megatron_config)
    if getattr(config, "stage", None) == "ray_dapo":  # which MindSpeed's argument parser does not know
        config.stage = "ray_grpo"
    initialize_func(config=config)
    modules = get_megatron_module()
    device = open_device(*placement.choose_device((plan.network or EngineSettings()).device))
    place = current_place(ep=plan.layout.ep)

    def load_engine() -> Engine | None:
        if plan.network is None or checkpoint is None:
            return None
        return orchestrated_engine(
            modules, model_provider, checkpoint, rules, device, place, plan.network, plan.megatron_config
        )

    return World(device, place, load_engine, lambda: _tokenizer(plan))


def check_rotary_base(megatron_config: Any, checkpoint: Path) -> None:
    """Refuse a base that may not be the checkpoint's. No weight would show it, and every score would be wrong.

    The orchestrator's network takes its base from `megatron_config`, whose default looks like a setting of 10,000.
    """
    if getattr(megatron_config, "position_embedding_type", None) != "rope":
        return
    given = getattr(megatron_config, "rotary_base", None) or _DEFAULT_ROTARY_BASE
    file = checkpoint / "config.json"
    saved = read_json(file) if file.is_file() else {}
    trained = saved.get("rope_theta") or (saved.get("rope_parameters") or {}).get("rope_theta")
    if trained is None and given == _DEFAULT_ROTARY_BASE:
        raise ModelError(
            "The reward model's rotary_base is Megatron's default of 10000, which is wrong for Qwen and Llama 3. Set "
            f"rotary_base in its model config. If 10000 is right, copy the original config.json into {checkpoint}."
        )
    if trained is not None and float(trained) != float(given):
        raise ModelError(
            f"{file} has a rope_theta of {trained}, but the reward model's rotary_base is {given}. The reward_config "
            "section inherits the policy's settings, so name the reward model's own entry in its `model`."
        )
