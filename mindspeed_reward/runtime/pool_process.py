"""What runs in each process of a ProcessPool: a guard, and under it the worker.

A worker stuck in C code notices nothing, so the guard does it all: it kills the worker when the pool asks or the pool's
process is gone, and then whatever the worker had started.
"""

import contextlib
import os
import pickle
import resource
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from mindspeed_reward.errors import RewardError
from mindspeed_reward.runtime.sandbox.guest.processes import (
    adopt_orphans,
    die_with_parent,
    end_descendants,
    exit_as,
    own_memory,
)

# A worker is replaced once it has kept this share of its memory, so that every request finds the rest free.
_KEPT_SHARE = 0.25


class Reply(NamedTuple):
    """A worker's answer to one request, and the state that it left the worker in."""

    result: Any
    error: Exception | None
    pid: int
    cpu_seconds: float
    is_filling_up: bool

    def unpack(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.result


def main() -> NoReturn:
    channel, host = int(sys.argv[1]), int(sys.argv[2])
    del sys.argv[1:]
    adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM])  # Until the guard can answer it.
    worker = os.fork()
    if worker:
        os.close(channel)
        _guard(worker, host)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    die_with_parent()
    os.set_inheritable(channel, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(channel))
    os._exit(0)


def _guard(worker: int, host: int) -> NoReturn:
    def on_signal(number: int, _: object) -> None:
        if number == signal.SIGTERM or os.getppid() != host:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, signal.SIGKILL)

    signal.signal(signal.SIGTERM, on_signal)
    signal.signal(signal.SIGALRM, on_signal)
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    while (ended := os.wait())[0] != worker:
        pass  # An orphan of the worker's.
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM, signal.SIGALRM])
    end_descendants()
    exit_as(os.waitstatus_to_exitcode(ended[1]))


def _serve(channel: Connection) -> None:
    handler: Any = None
    worker = os.getpid()
    full_size = 0

    def pickled_reply(result: Any, error: Exception | None) -> bytes:
        is_filling_up = bool(full_size) and own_memory()[0] > full_size
        return pickle.dumps(Reply(result, error, worker, time.process_time(), is_filling_up))

    while True:
        message = channel.recv_bytes()
        try:
            if handler is None:
                setup, memory_mb = pickle.loads(message)
                handler = setup()
                full_size = _cap_growth(memory_mb) if memory_mb else 0
                reply = pickled_reply(None, None)
            else:
                reply = pickled_reply(handler(pickle.loads(message)), None)
        except RewardError as error:
            reply = pickled_reply(None, error)
        except MemoryError:
            reply = _OUT_OF_MEMORY
        except Exception:
            reply = pickled_reply(None, RewardError(f"A pool process raised:\n{traceback.format_exc()}"))
        if os.getpid() != worker:  # The handler forked. A second reply would be taken for the next row's.
            return
        channel.send_bytes(reply)


# Made in advance, as there may be no memory left to make it.
_OUT_OF_MEMORY = pickle.dumps(Reply(None, MemoryError(), 0, 0.0, True))


def _cap_growth(megabytes: int) -> int:
    """Limit this process's memory, and give the size at which it should be replaced, or 0 if there is no /proc."""
    try:
        size = own_memory()[0]
    except OSError:
        return 0
    cap = size + (megabytes << 20)
    with contextlib.suppress(ValueError):  # A lower cap is already in force.
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    return size + int(_KEPT_SHARE * (megabytes << 20))
