"""One pipeline for several processes of one machine, with no Ray: a host process behind a Unix socket.

The first caller starts the host, which ends when its last caller has gone, however that went.
"""

import fcntl
import itertools
import json
import os
import pickle
import socket
import stat
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from mindspeed_reward.errors import ConfigError, RankError, RewardError
from mindspeed_reward.pipeline.config import ConfigSource, load_config
from mindspeed_reward.pipeline.gathering import GroupPart
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.pipeline.stream import RowStream
from mindspeed_reward.rows.sending import picklable
from mindspeed_reward.runtime.threads import settle
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from mindspeed_reward.pipeline.local_host import main; main()"
)
_POLL_SECONDS = 0.25
_OPENING = 0


class LocalStream:
    """A `RowStream` in the host called `name`. A host that has died fails its calls, and the next starts another."""

    def __init__(self, source: ConfigSource, name: str, environment: Mapping[str, str] = os.environ) -> None:
        self.config = load_config(source)
        self._source, self._name = source, name
        # The host is no rank of the trainer.
        self._environment = {key: value for key, value in environment.items() if key != "WORLD_SIZE"}
        self._lock = threading.RLock()
        self._numbers = itertools.count(_OPENING + 1)
        self._link = self._open()

    def submit(self, samples: Sequence[Sample], part: GroupPart | None = None) -> Future[list[Reward]]:
        with self._lock:
            if self._link.is_lost:
                self._link = self._open()
            return self._link.ask(next(self._numbers), (picklable(samples), part))

    def close(self) -> None:
        self._link.close()

    def _open(self) -> "_Link":
        with _locked_folder() as folder:
            link = _Link(_connect(folder / self._name, self._environment))
        try:
            link.ask(_OPENING, self._source).result()
        except BaseException:
            link.close()
            raise
        return link


class _Link:
    def __init__(self, connected: socket.socket) -> None:
        self.is_lost = False
        self._socket = connected
        self._channel = Connection(os.dup(connected.fileno()))
        self._sending = threading.Lock()
        self._calls: dict[int, Future[Any]] = {}
        threading.Thread(target=self._receive, name="reward-host-link", daemon=True).start()

    def ask(self, number: int, request: Any) -> Future[Any]:
        message = pickle.dumps(request)
        call = self._calls[number] = Future()
        call.add_done_callback(partial(self._forget, number))
        self._send(number, message)
        if self.is_lost:
            self._fail_all()
        return call

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _forget(self, number: int, call: Future[Any]) -> None:
        del self._calls[number]
        if call.cancelled():
            self._send(number, None)

    def _send(self, number: int, message: bytes | None) -> None:
        with self._sending, suppress(OSError):  # `_receive` finds out too
            self._channel.send((number, message))

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, message = self._channel.recv()
                if (call := self._calls.get(number)) is not None:
                    settle(call, _unpickled(message))
        self.is_lost = True
        self._fail_all()

    def _fail_all(self) -> None:
        for call in list(self._calls.values()):
            settle(call, RankError("The process that holds the job's scorers has ended. Look above for its output."))


def _unpickled(message: bytes) -> Any:
    try:
        return pickle.loads(message)
    except Exception as error:
        return RewardError(f"The shared pipeline's process and its caller cannot read each other: {error!r}")


@contextmanager
def _locked_folder() -> Iterator[Path]:
    """Whoever can reach a socket here can run code as this user. Not under TMPDIR, which may be too long a path."""
    folder = Path(f"/tmp/mindspeed-reward-hosts-{os.geteuid()}")
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise ConfigError(f"{folder} is not a folder that only you can open. Remove it.")
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if another thread has forked
        os.close(lock)


def _connect(path: Path, environment: Mapping[str, str]) -> socket.socket:
    caller = socket.socket(socket.AF_UNIX)
    if caller.connect_ex(str(path)) == 0:
        return caller
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen(1024)
        caller.connect(str(path))
        search_path = json.dumps([os.path.abspath(entry) for entry in sys.path])
        host = subprocess.Popen(
            [sys.executable, "-u", "-c", _BOOTSTRAP, str(listener.fileno()), search_path],
            stdin=subprocess.DEVNULL,
            stdout=2,
            pass_fds=[listener.fileno()],
            env=environment,
            start_new_session=True,  # it outlives the caller that happened to start it
        )
    threading.Thread(target=host.wait, name="reward-host-reaper", daemon=True).start()
    return caller


class _Host:
    def __init__(self) -> None:
        self.callers: set[Connection] = set()
        self.opened: Future[RowStream] = Future()
        self._opening = threading.Lock()

    def serve(self, channel: Connection) -> None:
        # Answers have a thread of their own, so that a caller that does not read holds up no other.
        answers: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=_send_all, args=(channel, answers), daemon=True).start()
        calls: dict[int, Future[Any]] = {}

        def answer(number: int, call: Future[Any]) -> None:
            calls.pop(number, None)
            if not call.cancelled():
                answers.put((number, call.exception() or (None if number == _OPENING else call.result())))

        with suppress(EOFError, OSError):
            while True:
                number, message = channel.recv()
                if message is None:
                    calls.get(number, Future()).cancel()
                    continue
                if isinstance(request := _unpickled(message), Exception):
                    answers.put((number, request))
                    continue
                call = self._open(request) if number == _OPENING else self.opened.result().submit(*request)
                if number != _OPENING:
                    calls[number] = call
                call.add_done_callback(partial(answer, number))
        for call in list(calls.values()):
            call.cancel()
        answers.put(None)
        self.callers.remove(channel)

    def _open(self, source: ConfigSource) -> Future[Any]:
        if self._opening.acquire(blocking=False):
            # On another thread, so that this one sees its caller go.
            work = partial(_settle_with, self.opened, lambda: RowStream(Runner(load_config(source))))
            threading.Thread(target=work, daemon=True).start()
        return self.opened


def _settle_with(future: Future[Any], work: Callable[[], Any]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)


def _send_all(channel: Connection, answers: SimpleQueue[Any]) -> None:
    with suppress(OSError):
        for number, outcome in iter(answers.get, None):
            try:
                message = pickle.dumps(outcome)
            except Exception as error:
                message = pickle.dumps(RewardError(f"The shared pipeline's answer cannot be sent: {error!r}"))
            channel.send((number, message))


def main() -> None:
    host = _Host()
    with socket.socket(fileno=int(sys.argv.pop())) as listener:
        listener.set_inheritable(False)
        listener.settimeout(_POLL_SECONDS)

        def admit() -> bool:
            try:
                caller = listener.accept()[0]
            except TimeoutError:
                return False
            caller.setblocking(True)
            host.callers.add(channel := Connection(caller.detach()))
            threading.Thread(target=host.serve, args=(channel,), daemon=True).start()
            return True

        while True:
            if not admit() and not host.callers:
                with _locked_folder():  # so that nobody connects between the last look and the end
                    if not admit():
                        Path(listener.getsockname()).unlink(missing_ok=True)
                        break
    if host.opened.done() and not host.opened.exception():
        host.opened.result().close()
