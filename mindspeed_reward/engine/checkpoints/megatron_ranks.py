"""Megatron's `torch` format: one file for each tensor, pipeline and expert rank, in `mp_rank_*` folders."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, count, takewhile
from pathlib import Path
from typing import Any

import torch

from mindspeed_reward.engine.checkpoints.megatron_arguments import arguments_as_dict
from mindspeed_reward.engine.checkpoints.megatron_experts import ExpertFiles, Rank, is_expert_weight
from mindspeed_reward.engine.checkpoints.pickles import load_state
from mindspeed_reward.engine.checkpoints.tiles import SavedModel, Tile, TiledWeight, is_model_weight
from mindspeed_reward.errors import ModelError

_RANK_FOLDER = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(?:_(\d+))?")
RANK_FILE = "model_optim_rng.pt"
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
_FINAL_NORM = "decoder.final_layernorm.weight"
_SPLIT_BY_ROW = re.compile(r"(word_embeddings|output_layer|linear_qkv|linear_fc1)\.(weight|bias)$")
_SPLIT_BY_COLUMN = re.compile(r"(linear_proj|linear_fc2|rm_head)\.weight$")

Weights = dict[str, torch.Tensor]
RankPaths = dict[tuple[int, int, int], Path]  # by tensor, pipeline and expert rank


def read_rank_files(folder: Path) -> SavedModel:
    paths = _rank_files(folder)
    first = _load_rank(folder, paths, (0, 0, 0))
    arguments = arguments_as_dict(first.get("args"))
    pp = arguments.get("pipeline_model_parallel_size") or 1 + max(stage for _, stage, _ in paths)
    if _FINAL_NORM in (first.get("model") or {}):  # with one stage, a lone suffix is the expert rank
        pp, paths = 1, {(rank, 0, second + third): path for (rank, second, third), path in paths.items()}
    tp = arguments.get("tensor_model_parallel_size") or 1 + max(rank for rank, _, _ in paths)
    ranks = {(rank, ep) for rank, _, ep in paths}
    experts = ExpertFiles(folder, ranks, arguments, tp)
    # All else is the same on every expert rank.
    dense = [min((each for each in ranks if each[0] == rank), default=(rank, 0)) for rank in range(tp)]

    def load_stage(stage: int) -> dict[Rank, list[Weights]]:
        def load(rank: Rank) -> list[Weights]:
            place = rank[0], stage, rank[1]
            return _chunks(_load_rank(folder, paths, place), paths[place])

        files = {rank: load(rank) for rank in dense}
        if any(is_expert_weight(name) for weights in files[dense[0]] for name in weights):
            files |= {rank: load(rank) for holder in experts.holders for rank in holder if rank not in files}
        return files

    stages = [load_stage(stage) for stage in range(pp)]
    if len({len(chunks) for stage in stages for chunks in stage.values()}) > 1:
        raise ModelError(
            f"{folder}: its ranks differ in their number of virtual stages, so they are of different runs."
        )
    # The layers pass through each rank's first virtual stage, then through each one's second.
    parts = [
        {rank: chunks[virtual] for rank, chunks in stage.items()}
        for virtual in range(len(stages[0][dense[0]]))
        for stage in stages
    ]
    if any(_FINAL_NORM in part[dense[0]] for part in parts[:-1]) or arguments.get("schedules_method") == "dualpipev":
        raise ModelError(
            f"{folder}: its stages are not in Megatron's own order. Convert it to plain or interleaved pipeline stages."
        )
    stored = dict(_renumbered(parts))
    weights: dict[str, TiledWeight] = {}
    for name, found in stored.items():
        router = stored.get(f"{name.partition('.experts.')[0]}.router.weight", {}).get(dense[0])
        if is_expert_weight(name) and router is not None:
            weights |= {own: _joined(own, shards, folder) for own, shards in experts.shards(name, found, len(router))}
        elif any(found[rank] is not None for rank in dense):
            weights[name] = _joined(name, [found[rank] for rank in dense], folder)
    return SavedModel(weights, arguments)


def _rank_files(folder: Path) -> RankPaths:
    matches = filter(None, (_RANK_FOLDER.fullmatch(path.name) for path in folder.iterdir()))
    return {(int(m[1]), int(m[2] or 0), int(m[3] or 0)): folder / m[0] / RANK_FILE for m in matches}


def _load_rank(folder: Path, paths: RankPaths, place: tuple[int, int, int]) -> dict[str, Any]:
    if place not in paths or not paths[place].is_file():
        suffixes = [f"_{place[axis]:03d}" for axis in (1, 2) if any(each[axis] for each in (place, *paths))]
        path = paths.get(place, folder / f"mp_rank_{place[0]:02d}{''.join(suffixes)}" / RANK_FILE)
        raise ModelError(f"{path} is missing. Every node needs the files of all the ranks that saved the checkpoint.")
    return load_state(paths[place])


def _chunks(state: dict[str, Any], path: Path) -> list[Weights]:
    """The rank's weights, by virtual stage."""
    keys = ["model"] if "model" in state else list(takewhile(state.__contains__, (f"model{i}" for i in count())))
    if not keys or not all(isinstance(state[key], dict) for key in keys):
        raise ModelError(f"{path} has no weights under `model` or `model0`, so it is not a Megatron checkpoint.")
    if "language_model" in state[keys[0]]:
        raise ModelError(f"{path} holds a legacy Megatron model. Convert it to an mcore model (use_mcore_models).")
    return [
        {name: value for name, value in state[key].items() if is_model_weight(name) and torch.is_tensor(value)}
        for key in keys
    ]


def _renumbered(parts: Sequence[Mapping[Rank, Weights]]) -> Iterator[tuple[str, dict[Rank, torch.Tensor | None]]]:
    """Each weight's shards. Stages number their layers from 0, and a noop layer has a number but no weights."""
    layers_before = 0
    for ranks in parts:
        names = dict.fromkeys(name for weights in ranks.values() for name in weights)
        own = sorted({int(match[1]) for name in names if (match := _LAYER.fullmatch(name))})
        for name in names:
            match = _LAYER.fullmatch(name)
            whole_name = f"decoder.layers.{layers_before + own.index(int(match[1]))}.{match[2]}" if match else name
            yield whole_name, {rank: weights.get(name) for rank, weights in ranks.items()}
        layers_before += len(own)


def _joined(name: str, found: Sequence[torch.Tensor | None], folder: Path) -> TiledWeight:
    shards = [shard.detach() for shard in found if shard is not None]
    axis = 0 if _SPLIT_BY_ROW.search(name) else 1 if _SPLIT_BY_COLUMN.search(name) else None
    if axis is None or shards[0].dim() <= axis:
        shards, axis = shards[:1], 0
    elif len(shards) < len(found) or len({shard.shape for shard in shards}) > 1:
        sizes = ", ".join("missing" if shard is None else str(list(shard.shape)) for shard in found)
        raise ModelError(f"{folder}: the tensor ranks' shards of {name} do not fit together: {sizes}.")
    elif "linear_fc1" in name:  # each shard is its gate, then its up; the whole is all the gate, then all the up
        shards = [shard.tensor_split(2)[half] for half in (0, 1) for shard in shards]
    shards = [torch.atleast_1d(shard) for shard in shards]
    *starts, total = accumulate((shard.shape[axis] for shard in shards), initial=0)
    size = tuple(total if each == axis else length for each, length in enumerate(shards[0].shape))
    tiles = [
        Tile(tuple(start if each == axis else 0 for each in range(len(size))), tuple(shard.shape), shard.detach)
        for start, shard in zip(starts, shards, strict=True)
    ]
    return TiledWeight(size, shards[0].dtype, tiles)
