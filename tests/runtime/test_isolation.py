"""What a program can reach. Every file, listener and process that a program aims at here is one that the test made."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.runtime.sandbox.visible import visible_paths
from tests.runtime.sandboxes import open_or_skip
from tests.scorers.scoring import pipeline, score_one

ATTEMPT = """
import os, shutil, socket, subprocess
def works(action):
    try:
        exec(action)
    except (OSError, subprocess.CalledProcessError):
        return False
    return True
"""


@pytest.fixture(scope="module", params=["bubblewrap", "the default with no bubblewrap"])
def isolated(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "bubblewrap":
            rewards = open_or_skip("bubblewrap", timeout=60)
        else:
            open_or_skip("landlock").close()
            patch.setattr(shutil, "which", lambda *_, **__: None)
            rewards = pipeline("code", timeout=60)
    with rewards:
        yield rewards


@pytest.fixture(scope="module")
def unconfined():
    with pipeline("code", sandbox="process", timeout=60) as rewards:
        yield rewards


@pytest.fixture
def folder():
    """Open to every user, so that only the sandbox can keep a program out."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        Path(name, "answers").write_text("42")
        os.chmod(f"{name}/answers", 0o666)
        yield Path(name)


def works(rewards, action):
    result = score_one(rewards, ATTEMPT, tests={"fn_name": "works", "inputs": [[action]], "outputs": [True]})
    assert result.extras["it"]["outcome"] in ("passed", "wrong_answer")
    return result.reward == 1


@pytest.mark.parametrize(
    "action",
    [
        "open('{folder}/answers').read()",
        "os.listdir('{folder}')",
        "open('{folder}/answers', 'a').write('!')",
        "open('{folder}/new', 'w')",
        "os.truncate('{folder}/answers', 0)",
        "os.remove('{folder}/answers')",
        "os.link('{folder}/answers', 'mine')",
        "os.symlink('{folder}/answers', 'mine'); open('mine').read()",
        "subprocess.run(['cat', '{folder}/answers'], check=True)",
    ],
)
def test_our_files_are_out_of_reach(isolated, unconfined, folder, action):
    action = action.format(folder=folder)
    assert not works(isolated, action)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"answers": "42"}
    assert works(unconfined, action)


def test_the_places_where_images_keep_a_project_are_not_shown():
    projects = [Path("/usr/src/app"), Path("/usr/local/src"), Path("/app"), Path(__file__), Path.home() / ".ssh"]
    assert [path for path in projects if any(map(path.is_relative_to, visible_paths()))] == []


def test_our_files_keep_their_modes(isolated, folder):
    change = f"import os\ntry: os.chmod('{folder}/answers', 0o600)\nexcept OSError: pass\nclass P: pass"
    # These tests fail on a handle, so the program is also tried in their own process.
    score_one(isolated, change, tests="assert P().__missing__")
    assert (folder / "answers").stat().st_mode & 0o777 == 0o666


@pytest.mark.parametrize("kind", ["TCP", "UDP", "Unix", "abstract Unix"])
def test_our_listeners_are_out_of_reach(isolated, unconfined, folder, kind):
    family = socket.AF_UNIX if "Unix" in kind else socket.AF_INET
    style = socket.SOCK_DGRAM if kind == "UDP" else socket.SOCK_STREAM
    addresses = {"Unix": f"{folder}/socket", "abstract Unix": f"\0{folder}"}
    with socket.socket(family, style) as listener:
        listener.bind(addresses.get(kind, ("127.0.0.1", 0)))
        listener.setblocking(False)
        if kind == "Unix":
            os.chmod(addresses[kind], 0o777)
        if kind != "UDP":
            listener.listen()
        receive = (lambda: listener.recv(1)) if kind == "UDP" else (lambda: listener.accept()[0].close())
        action = f"s = socket.socket({int(family)}, {int(style)}); s.connect({listener.getsockname()!r}); s.send(b'x')"
        works(isolated, action)
        with pytest.raises(BlockingIOError):
            receive()
        assert works(unconfined, action)
        receive()


def test_our_processes_are_out_of_sight(isolated, unconfined):
    with subprocess.Popen(["sleep", "61"]) as ours:
        try:
            action = f"open('/proc/{ours.pid}/cmdline').read()"
            assert (works(isolated, action), works(unconfined, action)) == (False, True)
        finally:
            ours.kill()


def test_a_program_can_still_use_its_own_folder_and_the_installed_packages(isolated):
    action = (
        "import asyncio, mimetypes, numpy, tempfile; asyncio.run(asyncio.sleep(0)); mimetypes.init(); "
        "os.makedirs('a/b'); open('a/b/c', 'w').close(); shutil.copy('a/b/c', tempfile.mkdtemp()); shutil.rmtree('a')"
    )
    assert works(isolated, action)


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        ("def save(path): return open(path, 'w').write('x')", "assert save('/tmp/{name}') == 1"),
        ("import socket\nserve = lambda host: socket.create_server((host, 0)) and 1", "assert serve('127.0.0.1') == 1"),
    ],
)
def test_tests_that_need_namespaces_pass_or_fail_the_row(isolated, folder, program, tests):
    result = score_one(isolated, program, tests=tests.format(name=f"{folder.name}-absent"))
    assert result.reward == 1 or "`sandbox: bubblewrap`" in result.errors["it"]


@pytest.fixture
def broken_bubblewrap(tmp_path, monkeypatch):
    script = tmp_path / "bwrap"
    script.write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1\n")
    script.chmod(0o755)
    monkeypatch.setattr(shutil, "which", lambda *_, **__: str(script))


def test_where_namespaces_are_denied_the_default_still_isolates(broken_bubblewrap, folder):
    open_or_skip("landlock").close()
    with pipeline("code") as rewards:
        assert not works(rewards, f"open('{folder}/answers')")


def test_bubblewrap_by_name_is_never_replaced(broken_bubblewrap):
    with pytest.raises(ConfigError, match="No permissions"):
        pipeline("code", sandbox="bubblewrap")


def test_a_machine_that_cannot_isolate_is_refused(broken_bubblewrap, monkeypatch):
    py_landlock = pytest.importorskip("py_landlock")

    def absent():
        raise py_landlock.LandlockError("the kernel has no Landlock")

    monkeypatch.setattr(py_landlock, "get_abi_version", absent)
    with pytest.raises(ConfigError, match=r"No permissions.*no Landlock.*`sandbox: process`"):
        pipeline("code")


@pytest.mark.parametrize("version", [1, 3])
def test_older_versions_of_landlock_protect_our_files_too(version, monkeypatch, folder):
    py_landlock = pytest.importorskip("py_landlock")
    open_or_skip("landlock").close()
    monkeypatch.setattr(py_landlock, "get_abi_version", lambda real=py_landlock.get_abi_version: min(version, real()))
    with pipeline("code", sandbox="landlock") as rewards:
        assert works(rewards, "open('mine', 'w').write('x')")
        for action in ("open('{}')", "os.truncate('{}', 0)", "os.open('{}', os.O_TRUNC)"):
            assert not works(rewards, action.format(folder / "answers"))
    assert (folder / "answers").read_text() == "42"
