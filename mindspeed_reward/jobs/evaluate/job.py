"""`eval`: score a labelled file, or read a run's record, and measure the rewards."""

from contextlib import closing
from pathlib import Path
from typing import Any

from mindspeed_reward.errors import InputError
from mindspeed_reward.jobs.evaluate.changes import compare
from mindspeed_reward.jobs.evaluate.evaluation import Evaluation, headline_figure
from mindspeed_reward.jobs.evaluate.labels import correctness, pair_side
from mindspeed_reward.jobs.records import recorded_groups, recorded_step
from mindspeed_reward.jobs.score.job import ScoredFile, scored_file
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.reading import samples_in
from mindspeed_reward.pipeline.record import Recorded
from mindspeed_reward.rows.inputs import Inputs

# A network's scores may differ this much from one batch to another. Any other scorer's differ only by rounding.
_NETWORK_TOLERANCE = 1e-4
_TOLERANCE = 1e-9


def evaluate_file(source: Inputs, config: PipelineConfig, evaluation: Evaluation) -> None:
    with scored_file(source, config.without_record()) as scored:
        _add_groups(scored, config, evaluation)


def evaluate_change(source: Inputs, old: PipelineConfig, new: PipelineConfig, evaluation: Evaluation) -> dict[str, Any]:
    """Evaluate the new config, and give the figures of `changes`. The two configs' models are loaded in turn."""
    kinds = [*old.scorer_classes().values(), *new.scorer_classes().values()]
    tolerance = _NETWORK_TOLERANCE if any(kind.reads_token_ids for kind in kinds) else _TOLERANCE
    with scored_file(source, old.without_record()) as before, scored_file(source, new.without_record()) as after:
        if before.summary.statuses.total() != after.summary.statuses.total():
            raise InputError(f"the two configs find different responses in {source.name}. Compare their `columns`.")
        _add_groups(after, new, evaluation)
        with closing(Evaluation()) as earlier:
            _add_groups(before, old, earlier)
            _, accuracy = headline_figure(earlier.summary()) or (None, None)
        changes = compare(before.rewards(), after.rewards(), tolerance)
        return changes | {"accuracy_before": accuracy, "failed_before": before.summary.statuses["failed"]}


def _add_groups(scored: ScoredFile, config: PipelineConfig, evaluation: Evaluation) -> None:
    evaluation.watch.watched = config.watched_scorers()
    for group in scored.groups():
        evaluation.add_group(group, recorded_step(group[0][0]))


def check_labels(source: Inputs, config: PipelineConfig, required: bool) -> None:
    """Refuse a bad label, or a file with none, before any scorer starts."""
    labelled = 0
    for sample in samples_in(source, config):
        labelled += correctness(sample, source.name) is not None or pair_side(sample) is not None
    if required and not labelled:
        raise InputError(
            f"{source.name} has nothing to check a reward against. Give pairs (`chosen` and `rejected`) or a `correct` "
            "column; the config can name yours, as in `columns: {correct: your_name}`. "
            "For rows with no labels, use `score --report`."
        )


def evaluate_record(folder: Path, evaluation: Evaluation) -> None:
    watched: set[str] = set()
    evaluation.watch.watched = watched

    def note_config(recorded: Recorded) -> None:
        watched.update(recorded.watched)
        step = recorded.step if recorded.trainer_step is None else recorded.trainer_step
        evaluation.note_digests(step, recorded.digests)

    for group in recorded_groups(folder, note_config):
        first_sample, _ = group[0]
        step, _, _ = first_sample.group_key.partition(":")
        evaluation.add_group(group, int(step))
