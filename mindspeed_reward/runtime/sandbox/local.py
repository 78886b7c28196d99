"""Choosing and opening a sandbox on this machine."""

import compileall
import sys

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.runtime.folders import remove_abandoned_folders
from mindspeed_reward.runtime.sandbox.bubblewrap import BubblewrapSandbox
from mindspeed_reward.runtime.sandbox.process import ProcessSandbox
from mindspeed_reward.runtime.sandbox.protocol import GUEST_FOLDER, Job, Sandbox, SandboxError

_PROBE = Job("import decimal", 30, 1 << 30, 1 << 20, 1, assertions=["assert decimal"])
_ADVICE = {
    "auto": "To run programs anyway, with access to your files and the network, add the line `sandbox: process`.",
    "bubblewrap": "Install bubblewrap (from apt, dnf or conda-forge) and allow it to create namespaces.",
    "landlock": "A container's seccomp profile must allow Landlock, as Docker's does from version 23.",
    "process": "Try `sandbox: e2b`.",
}


def open_local_sandbox(kind: str) -> Sandbox:
    """Open the sandbox of this name, or for `auto` the first that isolates. A trial program has run in it."""
    if sys.platform != "linux":
        raise ConfigError("The local sandboxes need Linux. Elsewhere, set `sandbox: e2b`.")
    remove_abandoned_folders()
    compileall.compile_dir(GUEST_FOLDER, quiet=2)  # A sandbox cannot save its own byte code.
    causes = []
    for name in ("bubblewrap", "landlock") if kind == "auto" else (kind,):
        try:
            return _probed(_new_sandbox(name))
        except SandboxError as error:
            causes.append(f"`{name}` cannot start: {error}.")
    lead = ["This machine cannot isolate a response's code."] if kind == "auto" else []
    raise ConfigError(" ".join([*lead, *causes, _ADVICE[kind]]))


def _new_sandbox(name: str) -> Sandbox:
    if name == "landlock":
        from mindspeed_reward.runtime.sandbox.landlock import LandlockSandbox  # Its libraries exist only on Linux.

        return LandlockSandbox()
    return BubblewrapSandbox() if name == "bubblewrap" else ProcessSandbox()


def _probed(sandbox: Sandbox) -> Sandbox:
    try:
        (run,) = sandbox.run(_PROBE).runs
        if not run.passed:
            raise SandboxError(f"a trial program failed: {run.outcome} {run.detail}")
    except BaseException:
        sandbox.close()
        raise
    return sandbox
