"""Making MindSpeed-RL wait for the rule worker, so that a reward model and the policy take turns on a device.

Its scripts start `initialize` without awaiting it, and under PPO and DAPO `compute_rm_score` too. But before the first
rollout, and before each update, they call `wait_all_ref_objs_run_over` on every reward worker that has that method.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import ref

import ray


@dataclass(frozen=True)
class WaitableActorClass:
    """Stands in for a Ray actor class. Its actors' handles are Ray's own, with `wait_all_ref_objs_run_over` added."""

    actor_class: Any
    actor_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def __ray_actor_class__(self) -> type:
        return self.actor_class.__ray_actor_class__

    def options(self, **options: Any) -> "WaitableActorClass":
        return replace(self, actor_options=options)

    def remote(self, *arguments: Any, **keywords: Any) -> Any:
        actor = self.actor_class.options(**self.actor_options).remote(*arguments, **keywords)
        # A weak reference, as Ray ends an actor when its last handle goes.
        actor.wait_all_ref_objs_run_over = partial(_wait_for_earlier_calls, ref(actor))
        return actor


def _wait_for_earlier_calls(actor: Any) -> None:
    """An actor runs one caller's calls in order, so they have all ended when an empty one returns."""
    ray.get(actor().__ray_ready__.remote())
