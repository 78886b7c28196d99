"""Opening a config's scorers, and finding which waits for which."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from mindspeed_reward.errors import ConfigError, RefusedError, RewardError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.configured_scorer import Adapt, ConfiguredScorer
from mindspeed_reward.runtime.loop import EventLoop
from mindspeed_reward.runtime.references import describe_error
from mindspeed_reward.scorers.base import Scorer
from mindspeed_reward.scorers.neural.shared_engines import sharing_engines
from mindspeed_reward.tokens.policy import Policy


def open_scorers(
    config: PipelineConfig,
    prebuilt: Mapping[str, Scorer],
    adapters: Mapping[str, Adapt],
    continuing: bool,
    policy: Policy | None,
    loop: EventLoop,
    resources: ExitStack,
) -> list[ConfiguredScorer]:
    """Open every scorer, and list them in the config's order. `resources` closes them, the prebuilt ones too."""
    classes = config.scorer_classes()
    opened = {}
    for scorer in prebuilt.values():
        resources.callback(_close, scorer, loop)
    with sharing_engines(asleep=config.sleep_between_steps):
        for name in sorted(config.scorers, key=lambda name: classes[name].loads_slowly):
            if name in prebuilt:
                scorer = prebuilt[name]
            else:
                scorer = _build(name, classes[name], config)
                resources.callback(_close, scorer, loop)
            if policy is not None:
                with _naming(name):
                    scorer.check_policy(policy)
            opened[name] = ConfiguredScorer(config, name, scorer, adapters.get(name), continuing)
            resources.callback(opened[name].calls.close)
    scorers = [opened[name] for name in config.scorers]
    readers = {scorer.name for scorer in scorers if scorer.scorer.reads_scores}
    # A reader of scores waits for every scorer that is not one itself, and is not gated by one.
    unblocked = [name for name in config.scorers if not _depends_on(config, name, readers)]
    for name in readers:
        opened[name].inputs = list(dict.fromkeys([*unblocked, *opened[name].inputs]))
    return scorers


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Puts the scorer's name before a refusal."""
    try:
        yield
    except RefusedError as error:
        error.args = (f"scorer {name!r}: {error}",)
        raise


def _build(name: str, kind: type[Scorer], config: PipelineConfig) -> Scorer:
    try:
        with _naming(name):
            scorer = kind(config.scorers[name])
    except RewardError:
        raise
    except Exception as error:
        if kind.__module__.startswith("mindspeed_reward."):
            raise
        raise ConfigError(f"scorer {name!r}: {kind.__name__} could not start: {describe_error(error)}") from error
    if not hasattr(scorer, "settings"):  # its __init__ did not call ours
        scorer.settings = config.scorers[name]
    return scorer


def _close(scorer: Scorer, loop: EventLoop) -> None:
    if inspect.isawaitable(closing := scorer.close()):
        loop.finish(closing)


def _depends_on(config: PipelineConfig, name: str, others: set[str]) -> bool:
    return name in others or any(_depends_on(config, inner, others) for inner in config.gate_inputs(name))
