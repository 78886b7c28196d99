"""Finding the config, and keeping one connection to its pipeline in each of a trainer's processes."""

import os
import threading

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.sharing import Callers, Connection, connect

CONFIG_VARIABLE = "MINDSPEED_REWARD_CONFIG"
_ONE_AT_A_TIME = "this trainer sends its responses one at a time."

_lock = threading.Lock()
_connections: dict[tuple[int, str, Callers], Connection] = {}


def config_path(path: str | None = None) -> str:
    """The absolute path of the config that is given, or else of the one that the environment names."""
    if not (path := path or os.environ.get(CONFIG_VARIABLE)):
        raise ConfigError(
            f"{CONFIG_VARIABLE} is not set in this process. Set it to the path of your rewards' YAML file. "
            "On a Ray cluster that is already running, set it in the job's runtime_env."
        )
    return os.path.abspath(os.path.expanduser(path))


def connection_for(
    path: str | None = None, callers: Callers = Callers.ROWS, *, no_groups: str | None = _ONE_AT_A_TIME
) -> Connection:
    """This process's connection for a config, however often a trainer loads the adapter's file.

    `no_groups` says why the caller has no whole groups, if it has none. A config that needs them is then refused.
    """
    path = config_path(path)
    key = (os.getpid(), path, callers)
    with _lock:
        config = _connections[key].config if key in _connections else load_config(path)
        if no_groups:
            config.refuse_partial_groups(no_groups)
        if key not in _connections:
            _connections[key] = connect(path, callers)
        return _connections[key]
