"""Scoring the rows of a verl job from their tokens, with what its config says about groups and validation."""

import asyncio
import re
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from mindspeed_reward.adapters.connecting import config_path, connection_for
from mindspeed_reward.adapters.verl_rows import VerlRows, answer_for, check_acc, setting
from mindspeed_reward.errors import ConfigError, InputError
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.sharing import Callers, GroupPart, submitted
from mindspeed_reward.sharing.connection import reads_groups
from mindspeed_reward.types import Reward

_GROUP_SECONDS = 1800.0


def uses_our_function(verl: Any) -> bool:
    path = setting(verl, "reward.custom_reward_function.path") or ""
    return re.search(r"mindspeed_reward[./]adapters[./]verl(\.py)?$", path) is not None


class VerlJob:
    """A job's scorers, as our manager uses them. `verl` is the trainer's config. A mistake in ours raises here."""

    def __init__(self, verl: Any, tokenizer: Any = None) -> None:
        given = setting(verl, "reward.custom_reward_function.reward_kwargs") or {}
        path = config_path(given.get("config"))
        config = load_config(path)
        self._acc, self._timeout = given.get("acc"), given.get("group_timeout", _GROUP_SECONDS)
        check_acc(self._acc, config)
        if not isinstance(self._timeout, int | float) or self._timeout <= 0:
            raise ConfigError(f"reward_kwargs.group_timeout is {self._timeout!r}. Give a number of seconds.")
        self._size = setting(verl, "actor_rollout_ref.rollout.n") or 1
        self._validation_size = setting(verl, "actor_rollout_ref.rollout.val_kwargs.n") or 1
        self._validates = setting(verl, "trainer.val_before_train") or (setting(verl, "trainer.test_freq") or 0) > 0
        self._has_queue = bool(setting(verl, "trainer.use_v1"))
        no_groups = self._why_no_groups(verl)
        self._gathers = reads_groups(config) and no_groups is None
        self._connection = connection_for(
            path, Callers.GROUP_PARTS if self._gathers else Callers.ROWS, no_groups=no_groups
        )
        self._rows = None if tokenizer is None else VerlRows(verl, tokenizer)
        self._validation_uids: set[str] = set()
        self._connecting: asyncio.Future[Any] | None = None

    def _why_no_groups(self, verl: Any) -> str | None:
        models = setting(verl, "reward.reward_model") or {}
        if models.get("enable") and not models.get("enable_resource_pool"):
            return "beside a reward model on its own devices, verl does not say which group a row is of."
        if self._validates and not self._has_queue and self._size != self._validation_size:
            return (
                "verl's older trainer does not say when it validates. Give rollout.val_kwargs.n the value of rollout.n."
            )
        return None

    async def score(
        self, tensors: Mapping[str, Any], fields: Mapping[str, Any], turns_apart: bool = False
    ) -> dict[str, Any]:
        """Score one row of a DataProto, and return verl's `reward_extra_info`."""
        evaluating = await self._is_validation(str(fields.get("uid")))
        (reward,) = await submitted(partial(self._submit, tensors, fields, turns_apart, evaluating))
        return answer_for(reward, self._connection.config, self._acc)

    async def _is_validation(self, uid: str) -> bool | None:
        """verl does not pass it on, but files each prompt that it validates in its queue's `val` partition."""
        if not self._validates:
            return False
        needs_size = self._gathers and self._size != self._validation_size
        if not self._has_queue or not (needs_size or self._connection.config.record):
            return None
        if uid in self._validation_uids:
            return True
        import transfer_queue

        self._connecting = self._connecting or asyncio.ensure_future(asyncio.to_thread(transfer_queue.init))
        await asyncio.shield(self._connecting)
        self._validation_uids = set((await transfer_queue.async_kv_list("val")).get("val", ()))
        return uid in self._validation_uids

    def _submit(
        self, tensors: Mapping[str, Any], fields: Mapping[str, Any], turns_apart: bool, evaluating: bool | None
    ) -> Future[list[Reward]]:
        part = None
        if self._gathers:
            if "uid" not in fields:
                raise InputError("verl gave this row no `uid`, so its group is not known.")
            part = GroupPart(str(fields["uid"]), self._validation_size if evaluating else self._size, self._timeout)
        try:
            assert self._rows is not None
            renames = self._connection.config.columns
            sample = self._rows.sample(tensors, fields, renames, turns_apart=turns_apart, evaluating=evaluating)
        except Exception:
            if part:
                self._connection.submit([], part)  # the rest of the group need not wait
            raise
        return self._connection.submit([sample], part)


def overlong_penalty(verl: Any, length: int) -> float | None:
    """DAPO's, from the settings of verl's `dapo` manager. None if it is off."""
    buffer = setting(verl, "reward.reward_kwargs.overlong_buffer_cfg")
    if not buffer or not buffer.get("enable"):
        return None
    limit, width = setting(verl, "reward.reward_kwargs.max_resp_len"), buffer.get("len")
    if not (limit and width and 0 < width <= limit):
        raise ConfigError("overlong_buffer_cfg needs a `len` from 1 to reward.reward_kwargs.max_resp_len.")
    return min(0.0, (limit - width - length) / width * buffer["penalty_factor"])
