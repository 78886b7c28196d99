"""TRL's reward function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mindspeed_reward.adapters.callers import calling_trainer, moment_of
from mindspeed_reward.adapters.translation import rows_of, sample_for, trainer_rewards
from mindspeed_reward.pipeline.config import ConfigSource
from mindspeed_reward.sample import Sample
from mindspeed_reward.sharing import Callers, connect
from mindspeed_reward.sharing.connection import visible_devices


class TrlReward:
    def __init__(
        self, config: ConfigSource, name: str, senders_devices: Mapping[str, str | None] | None = None
    ) -> None:
        self.__name__ = name  # TRL logs under it
        self._connection = connect(config, Callers.RANKS, trainers_devices=senders_devices)
        self._transcripts: Any = None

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
        config = self._connection.config
        rewards = self._connection.score(
            lambda: self._samples(prompts, completions, columns, trainer_state),
            all_ranks_call=trainer_state is not None,
        )
        numbers = trainer_rewards(rewards, config)
        for name in config.scorers:
            if log_extra:
                log_extra(f"scores/{name}", [reward.scores[name] for reward in rewards])
            if log_metric:
                # Row by row, so that TRL's mean is right when the processes have unequal numbers of scores.
                for reward in rewards:
                    log_metric(f"failures/{name}", float(name in reward.errors))
                    if (score := reward.scores[name]) is not None:
                        log_metric(f"rewards/{name}/mean", score)
        if log_metric:
            for key, value in self._connection.signals().items():
                log_metric(key, value)
        return numbers

    def _samples(
        self, prompts: Sequence[Any], completions: Sequence[Any], columns: Mapping[str, Any], state: Any
    ) -> list[Sample]:
        trainer = calling_trainer(state)
        moment, renames, samples = moment_of(state, trainer), self._connection.config.columns, []
        rows = zip(prompts, completions, rows_of(columns, len(completions)), strict=True)
        for position, (prompt, completion, row) in enumerate(rows):
            if tools := _tools(trainer, position):
                row["tools"] = tools
            count = self._policy_tokens(trainer, completion, row.get("completion_ids"))
            samples.append(sample_for(prompt, completion, row, position, renames, policy_tokens=count, **moment))
        return samples

    def _policy_tokens(self, trainer: Any, completion: Any, ids: Any) -> int | None:
        """`completion_ids` also hold the tools' results."""
        if ids is None or not isinstance(completion, list) or len(completion) < 2:
            return None if ids is None else len(ids)
        if (processor := getattr(trainer, "processing_class", None)) is None:
            return None
        if self._transcripts is None:
            from mindspeed_reward.tokens.transcripts import Transcripts

            tokenizer = getattr(processor, "tokenizer", processor)
            self._transcripts = Transcripts(tokenizer, getattr(trainer, "chat_template_kwargs", None))
        turns, count = self._transcripts.response(ids)
        return count if isinstance(turns, list) else None

    def close(self) -> None:
        """End the scorers now, and not when the program does."""
        self._connection.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Sent to another process, it opens scorers of its own there."""
        return TrlReward, (self._connection.source, self.__name__, visible_devices())


def _tools(trainer: Any, position: int) -> list[Any]:
    """The schemas that the policy's prompt was written with."""
    if not (tools := getattr(trainer, "tools", None)):
        return []
    from transformers.utils import get_json_schema

    if getattr(trainer, "environment_factories", None) and hasattr(trainer, "_env_tools"):
        tools = trainer._env_tools[trainer._batch_environments[position]]
    return [tool if isinstance(tool, dict) else get_json_schema(tool) for tool in tools]


def trl_reward(config: ConfigSource, *, name: str = "mindspeed_reward") -> TrlReward:
    """A function for `reward_funcs`, from a YAML file's path or a dict. A skipped row is None; a failed row raises."""
    return TrlReward(config, name)
