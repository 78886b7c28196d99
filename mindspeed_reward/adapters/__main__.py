"""`python -m mindspeed_reward.adapters TRAINER` prints the file to give a trainer that loads rewards by path."""

import argparse
from pathlib import Path

_FILES = {"verl": "verl.py", "openrlhf": "openrlhf.py", "swift": "plugins/mindspeed_reward_swift.py"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m mindspeed_reward.adapters", description="Print an adapter's path.")
    parser.add_argument("trainer", choices=_FILES)
    print(Path(__file__).resolve().parent / _FILES[parser.parse_args().trainer])
