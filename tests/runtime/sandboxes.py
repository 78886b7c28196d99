"""What the tests of the sandboxes, and of the scorers that use them, share."""

import pytest

from mindspeed_reward.errors import ConfigError
from tests.scorers.scoring import pipeline, score_one

ISOLATING_SANDBOXES = ["bubblewrap", "landlock"]
LOCAL_SANDBOXES = [*ISOLATING_SANDBOXES, "process"]


def open_or_skip(sandbox, **settings):
    """A pipeline with a `code` scorer. The test is skipped if this machine lacks that way of isolating."""
    try:
        return pipeline("code", sandbox=sandbox, **settings)
    except ConfigError as error:
        if sandbox not in ISOLATING_SANDBOXES:
            raise
        pytest.skip(str(error))


def reason_of(rewards, response, **columns):
    return score_one(rewards, response, **columns).reasons["it"]
