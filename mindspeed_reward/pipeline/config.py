"""A whole config: the scorers, and what stands beside them."""

import os
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, SerializeAsAny, ValidationError, ValidationInfo, field_validator, model_validator

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.pipeline.config_problems import describe_problems, nearest
from mindspeed_reward.pipeline.formulas import FormulaError, formula
from mindspeed_reward.pipeline.yaml_file import read_yaml
from mindspeed_reward.scorers.base import Scorer, Unit
from mindspeed_reward.scorers.registry import find_scorer, known_types, read_settings, scorer_class
from mindspeed_reward.scorers.settings import ScorerSettings, absolute_path, folder_or_hub_name
from mindspeed_reward.settings import Number, Settings


class PipelineConfig(Settings):
    """A config, checked. Its paths are absolute once `load_config` returns it."""

    # Each scorer's name and its settings.
    scorers: dict[str, SerializeAsAny[ScorerSettings]]
    # A formula over the scorers' names, which replaces the weighted sum.
    reward: str | None = None
    # For rows whose columns have other names: {our name: the name in the rows}.
    columns: dict[str, str] = Field(default_factory=dict)
    # The policy's tokenizer, as a folder or a hub name. It reads rows of token ids, and text with the policy's own
    # control markers, back into turns.
    policy: str | None = None
    # Run the code in the `policy` folder, which a few tokenizers need.
    policy_trust_remote_code: bool = False
    # Which assistant turns of a `messages` row the policy wrote: those after the `last` user turn, or `all`.
    policy_turns: Literal["last", "all"] | None = None
    # The reward of a skipped row, for a trainer that can only take a number. Unset, such a row stops the run.
    on_skip: Number | None = None
    # A folder in which every scored row is kept with its result.
    record: Path | None = None
    # Models hold accelerator memory only while a step is being scored. With `submit`, call `sleep()` yourself.
    sleep_between_steps: bool = False
    # When this many responses are unfinished, the next call waits.
    max_pending: int = Field(default=16384, ge=1)

    def without_record(self) -> "PipelineConfig":
        """A copy that records nothing: for a trial of the config, which is no step of its run."""
        return self.model_copy(update={"record": None})

    def scorer_classes(self) -> dict[str, type[Scorer]]:
        return {name: scorer_class(settings) for name, settings in self.scorers.items()}

    def scorers_by(self, *units: Unit) -> list[str]:
        """The names of the scorers that take this many samples at once."""
        return [name for name, kind in self.scorer_classes().items() if kind.unit(self.scorers[name]) in units]

    def gate_inputs(self, name: str) -> list[str]:
        """The scorers that this one's `only_if` names."""
        only_if = self.scorers[name].only_if
        return [] if only_if is None else formula(only_if).names

    def in_gate_order(self) -> list[str]:
        """The scorers' names, each after those that its `only_if` names."""
        return list(TopologicalSorter({name: self.gate_inputs(name) for name in self.scorers}).static_order())

    def used_scorers(self) -> list[str]:
        """The scorers whose scores go into the reward."""
        if self.reward is not None:
            return formula(self.reward).names
        return [name for name, own in self.scorers.items() if own.weight]

    def watched_scorers(self) -> list[str]:
        """Checks, and monitors, which the reward does not use. A run must not get worse by any of them."""
        monitors = self._monitors()
        return [name for name, kind in self.scorer_classes().items() if kind.is_check or name in monitors]

    def shaping_scorers(self) -> list[str]:
        """The scorers that cannot tell by themselves whether a response did its task."""
        monitors = self._monitors()
        return [name for name, kind in self.scorer_classes().items() if kind.shapes_only or name in monitors]

    def scorer_of_every_turn(self) -> str | None:
        """A scorer whose score depends on `policy_turns`, if there is one."""
        for name, kind in self.scorer_classes().items():
            reads_every_turn = not kind.is_check if kind.reads_every_turn is None else kind.reads_every_turn
            if reads_every_turn or self.scorers[name].per_turn:
                return name
        return None

    def _monitors(self) -> list[str]:
        used = self.used_scorers()
        return [name for name, kind in self.scorer_classes().items() if name not in used and not kind.is_teacher]

    def worst_score(
        self, name: str, choices: Sequence[float], scores: Mapping[str, float | None] | None = None
    ) -> float:
        """The lowest or the highest of the choices, whichever gives the lower reward beside a row's other scores."""
        low = min(choices)
        high = max(choices)
        if self.reward is None:
            return high if self.scorers[name].weight < 0 else low
        others = {other: 1.0 if scores is None else scores.get(other) or 0.0 for other in self.scorers}
        try:
            at_low, at_high = (formula(self.reward).evaluate(others | {name: end}) or 0.0 for end in (low, high))
        except FormulaError:
            return low
        return high if at_high < at_low else low

    def gated_out_score(self, name: str) -> float | Literal["worst"] | None:
        """A scorer's score where its `only_if` is false. Unset, that is null, unless a null would beat real scores."""
        own = self.scorers[name]
        if own.only_if is None or own.otherwise is not None:
            return own.otherwise
        if own.normalize:  # a null would count as the group's mean
            return "worst"
        if own.clip and not scorer_class(own).has_natural_zero:
            return self.worst_score(name, [0.0, *own.clip]) or None
        return None

    def needs_whole_groups(self) -> str | None:
        """Why a part of a group would get other rewards than the whole, or None."""
        reasons = [f"scorer {name!r} scores whole groups" for name in self.scorers_by("group")]
        reasons += [f"scorer {name!r} has `normalize: group`" for name, own in self.scorers.items() if own.normalize]
        worst = [name for name in self.scorers if self.gated_out_score(name) == "worst"]
        reasons += [f"scorer {name!r} has `otherwise: worst`" for name in worst]
        return reasons[0] if reasons else None

    def refuse_partial_groups(self, cause: str) -> None:
        """For a caller that cannot give whole groups. `cause` says why, and what to do instead."""
        if reason := self.needs_whole_groups():
            raise ConfigError(f"{reason}, but {cause}")

    @field_validator("scorers", mode="before")
    @classmethod
    def _read_scorers(cls, scorers: Any, info: ValidationInfo) -> dict[str, ScorerSettings]:
        if not isinstance(scorers, Mapping) or not scorers:
            raise ConfigError("scorers: should map each scorer's name to its settings, such as `correct: {type: math}`")
        settings = {}
        problems = []
        for name, given in scorers.items():
            try:
                settings[name] = _read_scorer(name, given, (info.context or {}).get("folder", Path.cwd()))
            except ConfigError as error:
                problems.append(str(error))
        if problems:
            raise ConfigError("\n".join(problems))
        return settings

    @field_validator("policy", mode="before")
    @classmethod
    def _read_policy(cls, policy: Any) -> Any:
        return _path_as_text(policy)

    @model_validator(mode="after")
    def _check_together(self) -> "PipelineConfig":
        for name, settings in self.scorers.items():
            self._check_formula(f"scorers.{name}.only_if", settings.only_if)
            if self.reward is not None and "weight" in settings.model_fields_set:
                raise ConfigError(f"scorers.{name}.weight: `reward` replaces the weighted sum. Put the weight there.")
        self._check_formula("reward", self.reward)
        try:
            self.in_gate_order()
        except CycleError as error:
            circle = " -> ".join(reversed(error.args[1]))
            raise ConfigError(f"only_if: these scorers wait for each other in a circle: {circle}") from None
        for name, settings in self.scorers.items():
            if settings.only_if is not None and not scorer_class(settings).has_natural_zero:
                self._check_gate(name)
            if settings.per_turn and name not in self.scorers_by("row"):
                raise ConfigError(f"scorers.{name}.per_turn: needs a scorer of single rows, not of groups or batches.")
        return self

    def _check_gate(self, name: str) -> None:
        """For a scorer with no natural zero: a row that fails the gate must not rank above one that passes it."""
        own = self.scorers[name]
        if own.otherwise == "worst" or name not in self.used_scorers():
            return
        if own.clip is None:
            raise ConfigError(
                f"scorers.{name}: its scores can be of any size, so a row that fails `only_if` could rank above one "
                "that passes. Set `otherwise: worst`, or bound the scores with `clip`."
            )
        if own.otherwise is not None and self.worst_score(name, [own.otherwise, *own.clip]) != own.otherwise:
            raise ConfigError(
                f"scorers.{name}.otherwise: with {own.otherwise:g}, a row that fails `only_if` ranks above one that "
                f"passes with {self.worst_score(name, own.clip):g}. Leave `otherwise` out, or set it to `worst`."
            )

    def _check_formula(self, key: str, text: str | None) -> None:
        try:
            names = [] if text is None else formula(text).names
        except ConfigError as error:
            raise ConfigError(f"{key}: {error}") from None
        for name in names:
            if name not in self.scorers:
                hint = nearest(name, self.scorers)
                advice = "" if hint.isidentifier() else ", which needs a name of letters, digits and _ to stand here"
                raise ConfigError(f"{key}: there is no scorer {name!r}; the nearest is '{hint}'{advice}")


ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | PipelineConfig


def load_config(source: ConfigSource) -> PipelineConfig:
    """Read a YAML file or a dict. Paths come out absolute, from the file's folder or else the working directory."""
    if isinstance(source, PipelineConfig | Mapping):
        return _read_config(source, Path.cwd())
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"a config is the path of a YAML file or a dict, not {type(source).__name__}")
    path = Path(os.path.expanduser(source))
    content = read_yaml(path)
    try:
        return _read_config(content, path.absolute().parent)
    except ConfigError as error:
        separator = "\n" if "\n" in str(error) else " "
        raise ConfigError(f"{path}:{separator}{error}") from None


def _read_config(content: Any, folder: Path) -> PipelineConfig:
    if not isinstance(content, PipelineConfig | Mapping):
        raise ConfigError("a config should start with `scorers:`, and name at least one scorer under it")
    try:
        config = PipelineConfig.model_validate(
            content if isinstance(content, PipelineConfig) else dict(content), context={"folder": folder}
        )
    except ValidationError as error:
        raise ConfigError("\n".join(describe_problems(error, PipelineConfig))) from None
    scorers = {name: own.model_copy(update=own.anchored(folder)) for name, own in config.scorers.items()}
    record = config.record and Path(absolute_path(config.record, folder))
    policy = folder_or_hub_name(config.policy, folder)
    return config.model_copy(update={"scorers": scorers, "record": record, "policy": policy})


def _read_scorer(name: object, given: Any, folder: Path) -> ScorerSettings:
    if not isinstance(name, str) or not name.strip():
        raise ConfigError(f"scorers: the name {name!r} should be text, and not empty")
    if isinstance(given, ScorerSettings):
        return given
    if not isinstance(given, Mapping) or "type" not in given:
        raise ConfigError(f"scorers.{name}: needs a `type`, as in `{name}: {{type: math}}`. {known_types()}")
    try:
        scorer = find_scorer(given["type"], folder)
    except ConfigError as error:
        raise ConfigError(f"scorers.{name}.type: {error}") from None
    try:
        return read_settings({key: _path_as_text(value) for key, value in given.items()}, scorer, folder)
    except ValidationError as error:
        raise ConfigError("\n".join(describe_problems(error, scorer.Settings, ("scorers", name)))) from None


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value
