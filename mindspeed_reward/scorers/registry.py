"""From a config's `type` to a scorer's class. A scorer's module is imported only when a config names it."""

import inspect
import pkgutil
from collections.abc import Mapping
from difflib import get_close_matches
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.runtime.references import anchored, describe_error, load_reference
from mindspeed_reward.scorers.base import Scorer
from mindspeed_reward.scorers.settings import ScorerSettings

ENTRY_POINT_GROUP = "mindspeed_reward.scorers"

_NOT_TYPES = ("answers", "base", "columns", "neural", "registry", "results", "settings", "stalls")
# The type `language_ratio` is `LanguageRatioScorer` in the module or package of that name, and so on.
BUILT_IN_TYPES = tuple(
    module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name not in _NOT_TYPES
)


def read_settings(given: Mapping[str, Any], scorer: type[Scorer], folder: Path) -> ScorerSettings:
    """Raises Pydantic's ValidationError."""
    name = given["type"]
    name = anchored(name, folder) if isinstance(name, str) else f"{scorer.__module__}:{scorer.__qualname__}"
    settings = scorer.Settings.model_validate({**given, "type": name})
    settings._scorer = scorer
    return settings


def scorer_class(settings: ScorerSettings) -> type[Scorer]:
    return settings._scorer or find_scorer(settings.type, Path())


def find_scorer(name: Any, folder: Path) -> type[Scorer]:
    """`name` is a built-in type, an entry point's name, `file.py:Class`, `package.module:Class` or the class."""
    found = _load(name, folder) if isinstance(name, str) else name
    if not isinstance(name, str) and not inspect.isclass(name):
        raise ConfigError(f"should be text. {known_types()}")
    if not (inspect.isclass(found) and issubclass(found, Scorer)):
        raise ConfigError(f"{name} is not a subclass of mindspeed_reward.Scorer. For a function, use `type: python`")
    if all(getattr(found, method) is getattr(Scorer, method) for method in ("score", "score_group", "score_batch")):
        raise ConfigError(f"{found.__name__} needs one of the methods `score`, `score_group` and `score_batch`")
    if not issubclass(found.Settings, ScorerSettings):
        raise ConfigError(f"the Settings of {found.__name__} must extend Scorer.Settings")
    return found


def known_types() -> str:
    return f"The types are {', '.join([*BUILT_IN_TYPES, *_entry_points()])}, or your own as file.py:Class"


def _load(name: str, folder: Path) -> Any:
    if name in BUILT_IN_TYPES:
        return getattr(import_module(f"{__package__}.{name}"), f"{name.title().replace('_', '')}Scorer")
    if ":" in name:
        return load_reference(anchored(name, folder))
    entries = _entry_points().get(name)
    if not entries:
        hint = get_close_matches(name.strip().lower(), [*BUILT_IN_TYPES, *_entry_points()], n=1, cutoff=0)[0]
        raise ConfigError(f"unknown type {name!r}; the nearest is '{hint}'. {known_types()}")
    if len(entries) > 1:
        raise ConfigError(f"several installed packages offer {name!r}. Name one of {', '.join(entries)}")
    (entry,) = entries.values()
    try:
        return entry.load()
    except Exception as error:
        raise ConfigError(f"importing {entry.value} raised {describe_error(error)}") from error


def _entry_points() -> dict[str, dict[str, metadata.EntryPoint]]:
    found: dict[str, dict[str, metadata.EntryPoint]] = {}
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        found.setdefault(entry.name, {})[entry.value] = entry
    return found


def restore_settings(values: Mapping[str, Any]) -> ScorerSettings:
    """What pickled settings become in another process."""
    return read_settings(values, find_scorer(values["type"], Path()), Path())
