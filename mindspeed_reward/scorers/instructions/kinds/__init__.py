"""Every kind of instruction, by its id. Importing a module enters its kinds in the table."""

from mindspeed_reward.scorers.instructions.kinds import (
    ifbench_layout,
    ifbench_tasks,
    ifbench_words,
    ifeval,
    open_instruct,
)
from mindspeed_reward.scorers.instructions.kinds.table import KINDS

__all__ = ["KINDS", "ifbench_layout", "ifbench_tasks", "ifbench_words", "ifeval", "open_instruct"]
