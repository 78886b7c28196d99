"""A user's code, named as `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from mindspeed_reward.errors import ConfigError

_OUR_FOLDER = str(Path(__file__).parents[1]) + os.sep


def anchored(reference: str, folder: Path) -> str:
    """The reference, with its file's path made absolute."""
    source, _, name = reference.rpartition(":")
    try:
        return f"{(folder / Path(source).expanduser()).resolve()}:{name}" if source.endswith(".py") else reference
    except (OSError, RuntimeError, ValueError):
        raise ConfigError(f"{reference!r} does not start with a usable path") from None


def load_reference(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if source.endswith(".py") and not os.path.isfile(source):
        raise ConfigError(f"there is no file {source}. A path is relative to the config file.")
    try:
        module = _import_file(Path(source).resolve()) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"importing {source} raised {describe_error(error)}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise ConfigError(f"{source} has no {name!r}. It defines: {', '.join(own) or 'nothing'}.") from None


def source_file(reference: str) -> Path | None:
    """Found without importing it or its packages."""
    source = reference.rpartition(":")[0]
    path = source if source.endswith(".py") else _module_file(source)
    return Path(path) if path and Path(path).is_file() else None


def describe_error(error: BaseException) -> str:
    """What a user's code raised, and where."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(_OUR_FOLDER)), None)
    place = f" ({Path(frame.filename).name}, line {frame.lineno})" if frame else ""
    return f"{type(error).__name__}: {str(error)[:1000]}".rstrip(": ") + place


def _import_file(path: Path) -> ModuleType:
    # Two configs may each have a rewards.py. A notebook's user may have edited it, so it is read anew.
    name = f"{path.stem}_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # For its neighbours.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _module_file(module: str) -> str | None:
    """Found without importing it or its packages."""
    top, *rest = module.split(".")
    if not top.isidentifier():
        return None
    spec = PathFinder.find_spec(top, [*sys.path, ""]) or importlib.util.find_spec(top)
    for name in rest:
        spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
    return spec.origin if spec else None
