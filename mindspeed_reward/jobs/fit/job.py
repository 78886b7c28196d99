"""`fit`: a reward head on a frozen backbone, from preference pairs."""

import asyncio
import json
import logging
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mindspeed_reward.engine.interface import Task
from mindspeed_reward.errors import InputError, RefusedError
from mindspeed_reward.jobs.progress import progress_bar
from mindspeed_reward.rows.drafts import draft_of
from mindspeed_reward.rows.forms import samples_from_row
from mindspeed_reward.rows.groups import group_key
from mindspeed_reward.rows.reading import read_rows
from mindspeed_reward.runtime.loop import run_together
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.neural.network import NetworkScorer, NetworkSettings
from mindspeed_reward.tokens.encoding import Encoded
from mindspeed_reward.types import Score

logger = logging.getLogger(__name__)

# Two for each fold.
LEAST_PROMPTS = 10
_MOST_FAILURES_SHOWN = 5


@dataclass(frozen=True)
class Pair:
    """A chosen and a rejected response, and where their row stands in the input."""

    chosen: Sample
    rejected: Sample
    place: str

    @property
    def prompt_key(self) -> str:
        return group_key(prompt=self.chosen.prompt) + "".join(image.digest for image in self.chosen.images)


@dataclass(frozen=True)
class PairFeatures:
    """Of the pairs whose two sides both went through the backbone."""

    chosen: NDArray[np.float32]
    rejected: NDArray[np.float32]
    prompts: list[str]
    last_tokens: set[int]


@dataclass(frozen=True)
class FitSummary:
    """What `fit` prints, and writes to fit.json."""

    pairs: int
    failed_pairs: int
    penalty: float
    held_out_accuracy: float


class _FeatureScorer(NetworkScorer):
    """Gives each row's last hidden state, in its extras."""

    task = Task.FEATURES

    def _score(self, row: Encoded, outputs: NDArray[np.float32]) -> Score:
        return Score(extras={"features": outputs, "last_token": int(row.tokens[-1])})


def fit(source: str | Path, settings: NetworkSettings, output: Path) -> FitSummary:
    """Whatever can be refused is refused before the long pass through the backbone."""
    output = output.expanduser().resolve()
    pairs = read_pairs(source)
    _check_output(output)
    from mindspeed_reward.jobs.fit.bradley_terry import assign_folds, fit_head
    from mindspeed_reward.jobs.fit.classifier import check_backbone, save_classifier

    backbone = settings.locate()
    check_backbone(backbone)
    features = pair_features(pairs, settings)
    head = fit_head(features.chosen, features.rejected, assign_folds(features.prompts))
    used = len(features.prompts)
    summary = FitSummary(used, len(pairs) - used, head.penalty, head.held_out_accuracy)
    with draft_of(output) as draft:
        draft.mkdir()
        save_classifier(backbone, head.weights, draft, features.last_tokens)
        (draft / "fit.json").write_text(json.dumps({"format": 1, **asdict(summary)}, indent=2) + "\n")
        for weights in draft.glob("*.safetensors"):  # safetensors lets only the owner read them
            shutil.copymode(draft / "fit.json", weights)
    return summary


def read_pairs(source: str | Path) -> list[Pair]:
    pairs = []
    for position, row in enumerate(read_rows(source)):
        samples = samples_from_row(row.fields, position, place=row.place, folder=row.source.folder)
        chosen = [sample for sample in samples if sample.columns.get("pair_side") == "chosen"]
        rejected = [sample for sample in samples if sample.columns.get("pair_side") == "rejected"]
        if not chosen or not rejected:
            raise InputError(f"{row.place}: this row is not a preference pair. Give `prompt`, `chosen` and `rejected`.")
        pairs += [Pair(*sides, row.place) for sides in product(chosen, rejected)]
    _require_prompts([pair.prompt_key for pair in pairs], f"{source} has pairs")
    return pairs


def pair_features(pairs: Sequence[Pair], settings: NetworkSettings) -> PairFeatures:
    kept: list[tuple[Pair, Score, Score]] = []
    failures = 0
    with closing(_FeatureScorer(settings)) as scorer, progress_bar("Pairs", len(pairs)) as advance:

        async def score(sample: Sample, pairs_done: int) -> Score:
            features = await scorer.score(sample)
            advance(pairs_done)
            return features

        sides = (score(*side) for pair in pairs for side in ((pair.chosen, 0), (pair.rejected, 1)))
        scores = asyncio.run(run_together(sides))
    for pair, chosen, rejected in zip(pairs, scores[::2], scores[1::2], strict=True):
        if error := chosen.error or rejected.error:
            failures += 1
            if failures <= _MOST_FAILURES_SHOWN:
                logger.warning("%s: this pair is left out: %r", pair.place, error)
        else:
            kept.append((pair, chosen, rejected))
    prompts = [pair.prompt_key for pair, _, _ in kept]
    _require_prompts(prompts, f"{failures:,} pairs failed, which leaves pairs")
    return PairFeatures(
        np.stack([chosen.extras["features"] for _, chosen, _ in kept]),
        np.stack([rejected.extras["features"] for _, _, rejected in kept]),
        prompts,
        {score.extras["last_token"] for _, *both in kept for score in both},
    )


def _require_prompts(prompts: list[str], subject: str) -> None:
    if (count := len(set(prompts))) < LEAST_PROMPTS:
        raise InputError(
            f"{subject} for {count} different prompt{'s' * (count != 1)}. Cross-validation needs {LEAST_PROMPTS} at "
            "least, and a useful head hundreds."
        )


def _check_output(output: Path) -> None:
    try:
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise RefusedError(f"{output} already exists. Choose a new folder, or remove that one.")
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()
    except OSError as error:
        raise RefusedError(f"{output} cannot be written: {error.strerror}. Choose another folder.") from error
