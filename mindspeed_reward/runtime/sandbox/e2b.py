"""Runs each job in a new machine of E2B's, under the same supervisor as the local sandboxes."""

import asyncio
import contextlib
import math
import os
import shlex
from typing import Any

from mindspeed_reward.errors import ConfigError, import_extra
from mindspeed_reward.runtime.cancellation import interrupted_by
from mindspeed_reward.runtime.faults import ATTEMPTS
from mindspeed_reward.runtime.sandbox.protocol import (
    ENVIRONMENT,
    GRACE_SECONDS,
    GUEST_FOLDER,
    Job,
    JobReport,
    Sandbox,
    SandboxError,
    guest_arguments,
    read_report,
)

_HOME = "/tmp/program"
_CODE = "/tmp/sandbox"
# E2B refuses to create a machine that would live longer, on its smallest plan.
_LONGEST_LIFETIME = 3600
_FIRST_PAUSE_SECONDS = 1.0


class E2BSandbox(Sandbox):
    """A machine of E2B's for each job, with no network."""

    kind = "e2b"

    def __init__(self, template: str | None) -> None:
        self._e2b = import_extra("e2b", "e2b", "`sandbox: e2b`")
        if not os.environ.get("E2B_API_KEY"):
            raise ConfigError("`sandbox: e2b` needs a key. Set E2B_API_KEY in the environment.")
        self._template = template
        self._guest = [
            {"path": f"{_CODE}/guest/{path.name}", "data": path.read_bytes()} for path in GUEST_FOLDER.glob("*.py")
        ]

    def _run_once(self, job: Job) -> JobReport:
        return asyncio.run(self._run_until_cancelled(job))

    def close(self) -> None:
        """Each machine ends with its row."""

    async def _run_until_cancelled(self, job: Job) -> JobReport:
        running = asyncio.ensure_future(self._run_with_retries(job))
        with interrupted_by(lambda: running.get_loop().call_soon_threadsafe(running.cancel)):
            return await running

    async def _run_with_retries(self, job: Job) -> JobReport:
        # Their machine removes itself after this long, even if we are killed.
        lifetime = min(math.ceil(job.wall_seconds) + 2 * GRACE_SECONDS, _LONGEST_LIFETIME)
        hopeless = (self._e2b.AuthenticationException, self._e2b.InvalidArgumentException, self._e2b.TemplateException)
        for attempt in range(ATTEMPTS):
            if attempt:
                await asyncio.sleep(_FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))
            try:
                return await asyncio.wait_for(self._run_on_new_machine(job, lifetime), lifetime)
            except Exception as error:
                failure = error
                if isinstance(error, (SandboxError, *hopeless)):
                    break
        raise SandboxError(f"E2B: {type(failure).__name__}: {failure}") from failure

    async def _run_on_new_machine(self, job: Job, lifetime: int) -> JobReport:
        machine = await self._e2b.AsyncSandbox.create(
            template=self._template, timeout=lifetime, allow_internet_access=False
        )
        try:
            # As root, so that the supervisor can run the program as a user who cannot touch it.
            encoded = job.encode([_HOME], wall_seconds=lifetime - 2 * GRACE_SECONDS)
            files = [*self._guest, {"path": f"{_CODE}/job", "data": encoded}]
            await machine.files.write_files(files, user="root")
            start = shlex.join(["python3", *guest_arguments(_CODE)])
            try:
                result: Any = await machine.commands.run(
                    # The job holds the tests, so it is gone before the program can look for it.
                    f"mkdir -p {_HOME} && cd {_HOME} && exec < {_CODE}/job && rm {_CODE}/job && exec {start}",
                    envs={**ENVIRONMENT, "HOME": _HOME, "TMPDIR": _HOME},
                    user="root",
                    timeout=lifetime - GRACE_SECONDS,
                )
            except self._e2b.CommandExitException as exit:
                result = exit
            return read_report(result.stdout, result.stderr, result.exit_code)
        finally:
            with contextlib.suppress(Exception):
                await machine.kill()
