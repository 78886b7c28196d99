"""The sandbox that gives each job namespaces of its own, through bubblewrap."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from mindspeed_reward.runtime.sandbox.process import LocalSandbox, our_tasks
from mindspeed_reward.runtime.sandbox.protocol import GUEST_FOLDER, Job, JobReport, SandboxError, guest_arguments
from mindspeed_reward.runtime.sandbox.visible import visible_paths, with_paths

# What root's supervisor needs, to run the program as another user and to end it. The program gets none.
_CAPABILITIES = ("CAP_SETUID", "CAP_SETGID", "CAP_CHOWN", "CAP_KILL", "CAP_DAC_OVERRIDE")
_HOME = "/sandbox-home"  # not /tmp, where parts of this Python may have to be mounted


class BubblewrapSandbox(LocalSandbox):
    """New namespaces for each response: no network, Python and the system read-only, and a folder in memory."""

    kind = "bubblewrap"
    # The group has both of bubblewrap's processes, and all in the namespace dies with the second. Nothing milder
    # reaches that one while it starts.
    _stop_signal = signal.SIGKILL

    def __init__(self) -> None:
        super().__init__()
        program = shutil.which("bwrap") or shutil.which("bwrap", path=f"{sys.prefix}/bin")
        if program is None:
            raise SandboxError("bwrap is not installed")
        try:
            options = subprocess.run([program, "--help"], capture_output=True, text=True, timeout=30).stdout
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SandboxError(str(error)) from error
        self._can_size_folders = "--size" in options
        # Not --die-with-parent: it can kill bubblewrap's first process just before that lets its second go on, which
        # then waits for ever. The supervisor notices our death by itself.
        self._namespaces = [program, "--as-pid-1", "--unshare-net", "--unshare-pid"]
        self._namespaces += ["--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try", "--cap-drop", "ALL"]
        if os.geteuid() == 0:
            # A user namespace would map one id, to root, whose processes the kernel does not count.
            self._namespaces += [part for name in _CAPABILITIES for part in ("--cap-add", name)]
        elif "--disable-userns" in options and not os.stat(program).st_mode & 0o4000:
            self._namespaces += ["--unshare-user", "--disable-userns"]
        # Since Linux 5.14, the kernel counts a user's processes in each user namespace apart.
        self._counted_apart = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 14)
        self._visible = visible_paths()
        self._mounts = _read_only_mounts(self._visible)

    def _run_once(self, job: Job) -> JobReport:
        folders = [_HOME, "/tmp", "/dev/shm"]
        # The supervisor keeps the limit on memory. This is only a bound, with room for a compiler's files.
        size = ["--size", str(job.memory_bytes + (1 << 30 if job.commands else 0))]
        command = [*self._namespaces, "--proc", "/proc", "--dev", "/dev"]
        for folder in folders:
            command += [*(size if self._can_size_folders else ()), "--tmpfs", folder]
        visible = with_paths(self._visible, job.commands.folders) if job.commands else self._visible
        command += self._mounts if visible == self._visible else _read_only_mounts(visible)
        command += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", _HOME]
        command += [sys.executable, *guest_arguments("/sandbox")]
        installs = [os.path.dirname(os.__file__), "/sandbox/guest"]
        encoded = job.encode(folders, other_tasks=0 if self._counted_apart else our_tasks(), installs=installs)
        return self._supervise(command, encoded, job.wall_seconds, _HOME, "/")


def _read_only_mounts(paths: list[str]) -> list[str]:
    mounts = [(path, path) for path in paths] + [(str(GUEST_FOLDER), "/sandbox/guest")]
    # Left to itself, bubblewrap gives a mount's parent folders a mode that shuts other users out.
    parents = sorted({str(parent) for _, target in mounts for parent in Path(target).parents} - {"/", "/tmp"})
    arguments = [part for parent in parents for part in ("--dir", parent)]
    return arguments + [part for source, target in mounts for part in ("--ro-bind", source, target)]
