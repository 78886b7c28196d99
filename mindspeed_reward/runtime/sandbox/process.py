"""Running the supervisor as a process of this machine, and the sandbox that adds nothing to that."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from mindspeed_reward.runtime.cancellation import interrupted_by
from mindspeed_reward.runtime.folders import TemporaryFolder, remove_folder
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

_LOOK_MILLISECONDS = 200


class LocalSandbox(Sandbox):
    """Starts a supervisor for each job, in a process group of its own."""

    # What the group is sent to end a job early. The supervisor answers SIGTERM by ending all that it started.
    _stop_signal = signal.SIGTERM

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._closed = False

    def close(self) -> None:
        with self._lock:
            self._closed = True
            running = list(self._running)
        for process in running:
            self._stop(process)
        for process in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)

    def _supervise(
        self, command: Sequence[str], job: bytes, seconds: float, home: str, start_in: str, keep: Sequence[int] = ()
    ) -> JobReport:
        """`keep` are the file descriptors that the supervisor inherits."""
        try:
            process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=start_in,
                env={**ENVIRONMENT, **_library_path(), "HOME": home, "TMPDIR": home},
                start_new_session=True,
                pass_fds=keep,
            )
        except OSError as error:
            return JobReport(disturbed=str(error))
        with process, self._listed(process), interrupted_by(partial(self._stop, process)):
            try:
                output, errors = _exchange(process, job, seconds + GRACE_SECONDS)
            except TimeoutError:
                self._stop(process)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                _signal_group(process, signal.SIGKILL)
                return JobReport(disturbed=f"the sandbox did not answer in {seconds + GRACE_SECONDS:.0f} s")
            process.wait()
        if self._closed:
            raise SandboxError("it is closed")
        return read_report(output, errors, process.returncode)

    @contextlib.contextmanager
    def _listed(self, process: subprocess.Popen[bytes]) -> Iterator[None]:
        with self._lock:
            self._running.add(process)
            if self._closed:
                self._stop(process)
        try:
            yield
        finally:
            with self._lock:
                self._running.discard(process)

    def _stop(self, process: subprocess.Popen[bytes]) -> None:
        _signal_group(process, self._stop_signal)
        _signal_group(process, signal.SIGCONT)


class ProcessSandbox(LocalSandbox):
    """The limits, a folder of its own and an empty environment. The network and our files stay within reach."""

    kind = "process"

    def __init__(self) -> None:
        super().__init__()
        self._folder = TemporaryFolder()
        self._folder.path.chmod(0o711)  # Root's programs run as other users.

    def close(self) -> None:
        super().close()
        self._folder.close()

    def _run_once(self, job: Job) -> JobReport:
        try:
            folder = tempfile.mkdtemp(dir=self._folder.path)
        except OSError as error:
            raise SandboxError(f"it has no folder to run in: {error}") from error
        try:
            return self._run_in(folder, job)
        finally:
            remove_folder(Path(folder))

    def _run_in(self, folder: str, job: Job, landlock: dict | None = None) -> JobReport:
        installs = [os.path.dirname(os.__file__), sys.prefix, str(GUEST_FOLDER), str(self._folder.path)]
        installs += filter(os.path.isdir, job.commands.folders if job.commands else ())
        encoded = job.encode([folder], other_tasks=our_tasks(), installs=installs, landlock=landlock)
        command = [sys.executable, *guest_arguments(str(GUEST_FOLDER.parent))]
        keep = [landlock["ruleset"]] if landlock else []
        return self._supervise(command, encoded, job.wall_seconds, folder, folder, keep)


def our_tasks() -> int:
    """This user's processes and threads, with room for more: they share the kernel's limit with a program's."""
    if os.geteuid() == 0:
        return 0
    tasks = 256
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if folder.stat().st_uid == os.getuid():
                tasks += len(os.listdir(folder / "task"))
    return tasks


def _exchange(process: subprocess.Popen[bytes], job: bytes, seconds: float) -> tuple[str, str]:
    """As `communicate`, but it also ends what a killed process left holding the pipes. Raises TimeoutError."""
    assert process.stdin and process.stdout and process.stderr
    received = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
    unsent, open_outputs = memoryview(job), set(received)
    poller = select.poll()
    poller.register(process.stdin, select.POLLOUT)
    os.set_blocking(process.stdin.fileno(), False)
    for descriptor in received:
        poller.register(descriptor, select.POLLIN)
    deadline = time.monotonic() + seconds
    while open_outputs:
        events = poller.poll(_LOOK_MILLISECONDS)
        if not events and _has_ended(process):
            _signal_group(process, signal.SIGKILL)
        if not events and time.monotonic() > deadline:
            raise TimeoutError
        for descriptor, _ in events:
            if descriptor in received:
                data = os.read(descriptor, 1 << 16)
                received[descriptor] += data
                is_done = not data
            else:
                try:
                    unsent = unsent[os.write(descriptor, unsent) :]
                except BrokenPipeError:
                    unsent = unsent[:0]
                is_done = not unsent
            if is_done:
                poller.unregister(descriptor)
                open_outputs.discard(descriptor)
    output, errors = (data.decode(errors="replace") for data in received.values())
    return output, errors


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    """The process is not reaped, so that its id, which is also its group's, cannot pass to another."""
    try:
        return os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return True


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    if process.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, number)


def _library_path() -> dict[str, str]:
    """A Python built as a shared library may not start without it."""
    return {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
