"""The transport for one machine with no Ray: the host is a process behind a Unix socket.

The first caller starts that process, which ends when its last caller has gone, however that went.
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
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection as Channel
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from mindspeed_reward.errors import ConfigError, RankError, RewardError
from mindspeed_reward.runtime.threads import result_of, settle
from mindspeed_reward.sharing.host import Host, HostProcess

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from mindspeed_reward.sharing.over_socket import main; main()"
)
_POLL_SECONDS = 0.25


class SocketLink:
    """Calls the host process of this name, and starts it if there is none. Each call has a number."""

    def __init__(self, name: str, open_host: Callable[[], Host], variables: Mapping[str, str | None]) -> None:
        """`variables` are set for a host that this starts, or unset where they are None."""
        self.is_lost = False
        with _locked_folder() as folder:
            self._socket = _connect(folder / name, variables)
        self._channel = Channel(os.dup(self._socket.fileno()))
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._calls: dict[int, Future[Any]] = {}
        threading.Thread(target=self._receive, name="reward-host-link", daemon=True).start()
        try:
            result_of(self.call("open", open_host))
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        message = pickle.dumps((method, *arguments))
        number = next(self._numbers)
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
                    try:
                        settle(call, pickle.loads(message))
                    except Exception as error:
                        settle(call, RewardError(f"The shared pipeline's answer cannot be read: {error!r}"))
        self.is_lost = True
        self._fail_all()

    def _fail_all(self) -> None:
        for call in list(self._calls.values()):
            settle(call, RankError("The process that holds the job's scorers has ended. Look above for its output."))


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


def _connect(path: Path, variables: Mapping[str, str | None]) -> socket.socket:
    caller = socket.socket(socket.AF_UNIX)
    if caller.connect_ex(str(path)) == 0:
        return caller
    path.unlink(missing_ok=True)
    environment = {**os.environ, **variables, "WORLD_SIZE": None}  # the host is no rank of the trainer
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
            env={name: value for name, value in environment.items() if value is not None},
            start_new_session=True,  # it outlives the caller that happened to start it
        )
    threading.Thread(target=host.wait, name="reward-host-reaper", daemon=True).start()
    return caller


def _serve(process: HostProcess, channel: Channel) -> None:
    """Answer one caller until it goes. A message of None cancels the call of that number."""
    # Answers have a thread of their own, so that a caller that does not read holds up no other.
    answers: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_send_all, args=(channel, answers), daemon=True).start()
    calls: dict[int, Future[Any]] = {}

    def answer(number: int, call: Future[Any]) -> None:
        del calls[number]
        if not call.cancelled():
            answers.put((number, call.exception() or call.result()))

    with suppress(EOFError, OSError):
        while True:
            number, message = channel.recv()
            if message is None:
                calls.get(number, Future()).cancel()
                continue
            try:
                call = calls[number] = process.call(*pickle.loads(message))
            except Exception as error:
                answers.put((number, error))
            else:
                call.add_done_callback(partial(answer, number))
    for call in list(calls.values()):
        call.cancel()
    answers.put(None)


def _send_all(channel: Channel, answers: SimpleQueue[Any]) -> None:
    with suppress(OSError):
        for number, outcome in iter(answers.get, None):
            try:
                message = pickle.dumps(outcome)
            except Exception as error:
                message = pickle.dumps(RewardError(f"The shared pipeline's answer cannot be sent: {error!r}"))
            channel.send((number, message))


def main() -> None:
    process = HostProcess()
    serving: list[threading.Thread] = []
    with socket.socket(fileno=int(sys.argv.pop())) as listener:
        listener.set_inheritable(False)
        listener.settimeout(_POLL_SECONDS)

        def admit() -> bool:
            try:
                caller = listener.accept()[0]
            except TimeoutError:
                return False
            caller.setblocking(True)
            serving.append(threading.Thread(target=_serve, args=(process, Channel(caller.detach())), daemon=True))
            serving[-1].start()
            return True

        while True:
            serving[:] = [thread for thread in serving if thread.is_alive()]
            if not admit() and not serving:
                with _locked_folder():  # so that nobody connects between the last look and the end
                    if not admit():
                        Path(listener.getsockname()).unlink(missing_ok=True)
                        break
    if process.host is not None:
        process.host.close()
