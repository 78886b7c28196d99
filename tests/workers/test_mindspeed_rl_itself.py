"""MindSpeed-RL's own trainers under the launcher. Set MINDSPEED_RL to a checkout of it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.skipif("MINDSPEED_RL" not in os.environ, reason="MINDSPEED_RL does not name a checkout")
def test_their_scripts_get_the_right_rewards_and_take_turns_with_the_model():
    command = [sys.executable, "-m", "scripts.check_mindspeed_rl", os.path.abspath(os.environ["MINDSPEED_RL"])]
    outcome = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
