"""How to call a server."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from mindspeed_reward.settings import Number, Settings

FREE_KEYS = frozenset({"concurrency", "retries", "backoff", "request_timeout"})


def _check_url(url: str) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("should be a URL that starts with http:// or https://")
    if parts.username or parts.password:
        raise ValueError("should hold no password; put the key in an environment variable")
    return url.strip()


def _check_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("should be the name of an environment variable, not the key itself")
    return name


Url = Annotated[str, AfterValidator(_check_url)]
VariableName = Annotated[str, AfterValidator(_check_variable)]


class EndpointSettings(Settings):
    """The keys of every scorer that calls a server."""

    # The most calls in flight at once.
    concurrency: int = Field(default=32, ge=1, le=4096)
    # How often a failed call is tried again. By default that is 12 times if the server is busy or away, and else 4.
    retries: int | None = Field(default=None, ge=0, le=100)
    # Seconds before the first retry. Each later wait is twice as long.
    backoff: Number = Field(default=0.5, ge=0)
    # Seconds for one attempt; `timeout` covers a row's attempts together.
    request_timeout: Number = Field(default=120, gt=0)
