"""TRL's reward function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mindspeed_reward.adapters.callers import callers_value, calling_trainer
from mindspeed_reward.adapters.trl_rows import TrlRows, TrlSetup
from mindspeed_reward.pipeline.config import ConfigSource
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.sharing import Callers, connect
from mindspeed_reward.sharing.connection import Devices, visible_devices
from mindspeed_reward.types import Reward


@dataclass(frozen=True)
class _Sender:
    """What a copy of the function keeps of the process that pickled it."""

    devices: Devices
    setup: TrlSetup | None


class TrlReward:
    """A callable for `reward_funcs`. A pickled copy opens scorers of its own, as in `AsyncGRPOTrainer`'s helper."""

    def __init__(self, config: ConfigSource, name: str, sender: _Sender | None = None) -> None:
        self.__name__ = name  # TRL logs under it
        self._connection = connect(config, Callers.RANKS, trainers_devices=sender.devices if sender else None)
        self._sender = sender
        self._rows = TrlRows(self._connection.config, sender.setup if sender else None, is_copy=sender is not None)

    def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        *,
        log_metric: Callable[[str, float], None] | None = None,
        log_extra: Callable[[str, list[Any]], None] | None = None,
        trainer_state: Any = None,
        **columns: Any,
    ) -> list[float | None]:
        # TRL does not pass itself, but it passes one of its methods.
        trainer = getattr(log_metric, "__self__", None)
        if getattr(trainer, "processing_class", None) is None:
            trainer = calling_trainer(trainer_state)
        rewards = self._connection.score(
            lambda: self._rows.samples(prompts, completions, columns, trainer, trainer_state),
            all_ranks_call=trainer_state is not None,
        )
        # TRL leaves a row out of its group's advantages if no function gives it a number.
        numbers = [None if reward.status == "skipped" else require_number(reward, None) for reward in rewards]
        if log_extra:
            for name in self._connection.config.scorers:
                log_extra(f"scores/{name}", [reward.scores[name] for reward in rewards])
        if log_metric:
            _log_metrics(log_metric, rewards, self._connection.signals())
        return numbers

    def close(self) -> None:
        """End the scorers now, and not when the program does."""
        self._connection.close()

    def __reduce__(self) -> tuple[Any, ...]:
        trainer = callers_value(lambda value: value.state and value.args and value.processing_class is not None)
        setup = self._sender.setup if self._sender else None
        if trainer is not None:
            setup = TrlSetup.of(trainer)
        return TrlReward, (self._connection.source, self.__name__, _Sender(visible_devices(), setup))


def _log_metrics(log: Callable[[str, float], None], rewards: Sequence[Reward], signals: Mapping[str, float]) -> None:
    # Row by row, so that TRL's mean is right when the processes have unequal numbers of scores.
    for reward in rewards:
        for name, score in reward.scores.items():
            log(f"failures/{name}", float(name in reward.errors))
            if score is not None:
                log(f"rewards/{name}/mean", score)
    for key, value in signals.items():
        log(key, value)


def trl_reward(config: ConfigSource, *, name: str = "mindspeed_reward") -> TrlReward:
    """A function for `reward_funcs`, from a YAML file's path or a dict. A skipped row is None; a failed row raises."""
    return TrlReward(config, name)
