"""One worker of a ProcessPool, as the pool sees it: its start, the clock on a call, and its end."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Pipe

import psutil

from mindspeed_reward.runtime.cancellation import interrupted_by
from mindspeed_reward.runtime.faults import MachineFault, backstop_seconds
from mindspeed_reward.runtime.pool_process import Reply
from mindspeed_reward.runtime.sandbox.guest.processes import describe_exit, is_outside_kill

_TICK_SECONDS = 0.1
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from mindspeed_reward.runtime.pool_process import main; main()"
)


@dataclass(frozen=True)
class Stopped:
    """The result of a call that used up its own time, or that crashed its process."""

    timed_out: bool
    reason: str


class PoolWorker:
    """A worker process, under the guard that pool_process.py describes."""

    def __init__(self) -> None:
        self._channel, theirs = Pipe()
        self._last_reply: Reply | None = None
        search_path = json.dumps([os.path.abspath(entry) for entry in sys.path])
        with theirs:
            self.guard = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOTSTRAP, str(theirs.fileno()), str(os.getpid()), search_path],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Our standard output may be carrying results.
                pass_fds=[theirs.fileno()],
                env={"OMP_NUM_THREADS": "1", **os.environ},
                start_new_session=True,  # Ctrl-C is for the caller to handle.
            )

    def is_waiting(self) -> bool:
        return not self._channel.poll()

    def ask(self, message: bytes, timeout: float) -> Reply | Stopped:
        """Raises MachineFault if the process is killed from outside, or starved of CPU."""
        with interrupted_by(self.guard.terminate):
            try:
                self._channel.send_bytes(message)
                if not self._wait_for_reply(timeout):
                    return Stopped(True, f"timed out after {timeout:g} s")
                self._last_reply = reply = pickle.loads(self._channel.recv_bytes())
            except (EOFError, OSError):
                self.end()
                reason = f"its process (pid {self.guard.pid}) {describe_exit(self.guard.returncode)}"
                if is_outside_kill(self.guard.returncode):
                    raise MachineFault(reason) from None
                return Stopped(False, reason)
        return Stopped(False, "ran out of memory") if isinstance(reply.error, MemoryError) else reply

    def end(self) -> None:
        self.guard.terminate()
        try:
            self.guard.wait(5)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(self.guard.pid, signal.SIGKILL)
            self.guard.wait()
        self._channel.close()

    def _wait_for_reply(self, timeout: float) -> bool:
        """False once the call has computed or slept for `timeout`. Waiting for a core or a disk does not count."""
        if self._last_reply is None:  # It is still starting.
            return self._channel.poll(timeout)
        pid, cpu_before = self._last_reply.pid, self._last_reply.cpu_seconds
        started = looked = time.monotonic()
        charged = 0.0
        while not self._channel.poll(min(_TICK_SECONDS, timeout)):
            now = time.monotonic()
            with contextlib.suppress(psutil.Error):  # The channel is about to say that it died.
                process = psutil.Process(pid)
                cpu = sum(process.cpu_times()[:2])
                # A long gap means that we were paused, and so perhaps was the worker.
                asleep = min(now - looked, 2 * _TICK_SECONDS) if process.status() == psutil.STATUS_SLEEPING else 0
                # A function that computes on many threads is charged no more than the time that passed.
                charged += max(min(cpu - cpu_before, now - looked), asleep)
                cpu_before = cpu
            looked = now
            if charged >= timeout:
                return self._channel.poll()
            if now - started > backstop_seconds(timeout) and not self._channel.poll():
                raise MachineFault(f"its process got {charged:.1f} s of CPU in {now - started:.0f} s")
        return True
