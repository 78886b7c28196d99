"""The real hub client, against a small hub of our own on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import __version__ as hub_version
from huggingface_hub import constants, file_download

from mindspeed_reward.engine.checkpoints.hub import locate_model
from mindspeed_reward.errors import ModelError
from mindspeed_reward.model_folders import base_folder

COMMIT, OLD_COMMIT = "a" * 40, "b" * 40
SMALL = {"config.json": b"{}", "tokenizer.json": b"{ }", "chat_template.jinja": b"x"}
UNWANTED = {"README.md": b"1", "modeling.py": b"2", "onnx/config.json": b"3", "original/tokenizer.model": b"4"}
SHARDS = {
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode(),
    "1.safetensors": b"one",
    "2.safetensors": b"two",
}


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        commit = OLD_COMMIT if "/v1" in path or OLD_COMMIT in path else COMMIT
        files = files | {"model.safetensors": b"first"} if commit == OLD_COMMIT else files
        if "/org/model" not in path:
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif "/gone" in path:
            self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()
            ]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            info = {"id": "org/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(info).encode())
        else:
            data = files[path.split("/", 5)[5]]
            self.answer(200, data, {"ETag": f'"{digest(data)}"', "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.requests = {}, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        # Releases before 1.0 keep a copy, and would ask the real hub.
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield SimpleNamespace(files=server.files, requests=server.requests)
        server.shutdown()


@pytest.mark.parametrize(
    ("wanted", "other_weights"),
    [
        ({"model.safetensors": b"new"}, {"pytorch_model.bin": b"old"}),
        (SHARDS, {"consolidated.safetensors": b"all"}),
        ({"pytorch_model.bin": b"old"}, {"training_args.bin": b"args"}),
    ],
)
def test_only_the_needed_files_are_downloaded_and_only_once(hub, wanted, other_weights):
    hub.files.update(SMALL | UNWANTED | wanted | other_weights)
    folder = locate_model("org/model")
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == SMALL | wanted
    hub.requests.clear()
    assert locate_model("org/model") == folder
    assert hub.requests == []


@pytest.mark.skipif(hub_version.startswith("0."), reason="its client cannot go offline once it has a session")
def test_an_interrupted_download_is_refused_offline_and_finished_online(hub, monkeypatch):
    hub.files.update(SMALL | SHARDS)
    shard = locate_model("org/model") / "2.safetensors"
    shard.unlink()
    with monkeypatch.context() as offline, pytest.raises(ModelError, match="network"):
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        locate_model("org/model")
    assert (locate_model("org/model") / shard.name).read_bytes() == b"two"


@pytest.mark.parametrize(
    ("name", "files", "cause"),
    [
        ("org/misspelt", {}, "neither a folder here nor a model"),
        ("org/model", {"tokenizer.json": b"{ }"}, "no config.json"),
        ("org/model", SMALL | {"model.gguf": b"1"}, "none were downloaded"),
    ],
)
def test_a_name_that_gives_no_model_is_refused(hub, name, files, cause):
    hub.files.update(files)
    with pytest.raises(ModelError, match=cause):
        locate_model(name)


def test_a_revision_picks_its_own_weights(hub, tmp_path):
    hub.files.update(SMALL | {"model.safetensors": b"new"})
    for revision, weights in [(None, b"new"), ("v1", b"first"), (OLD_COMMIT, b"first"), (None, b"new")]:
        assert (locate_model("org/model", revision) / "model.safetensors").read_bytes() == weights
    with pytest.raises(ModelError, match="no revision 'gone'"):
        locate_model("org/model", "gone")
    with pytest.raises(ModelError, match="not a hub name"):
        locate_model(tmp_path, "v1")


def test_code_is_downloaded_only_once_it_is_trusted(hub):
    config = json.dumps({"auto_map": {"AutoModel": "modeling.Reward"}}).encode()
    hub.files.update(SMALL | UNWANTED | {"config.json": config, "model.safetensors": b"new"})
    assert not (locate_model("org/model") / "modeling.py").exists()
    assert (locate_model("org/model", with_code=True) / "modeling.py").exists()
    hub.requests.clear()
    locate_model("org/model", with_code=True)
    assert hub.requests == []


def test_an_adapter_comes_with_its_base_at_the_revision_that_it_names(hub, tmp_path):
    hub.files.update(SMALL)
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "org/model", "revision": "v1"}')
    assert (base_folder(locate_model(tmp_path)) / "model.safetensors").read_bytes() == b"first"


@pytest.mark.parametrize("beside", [{}, SMALL | {"model.safetensors": b"new"}])
def test_an_adapter_on_the_hub_is_downloaded_once(hub, tmp_path, beside):
    options = json.dumps({"base_model_name_or_path": str(tmp_path)}).encode()
    hub.files.update(beside | {"adapter_config.json": options, "adapter_model.safetensors": b"lora"})
    folder = locate_model("org/model")
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == hub.files
    assert base_folder(folder) == (folder if beside else tmp_path)
    hub.requests.clear()
    assert locate_model("org/model") == folder
    assert hub.requests == []


def test_paths_never_reach_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "org" / "model").mkdir(parents=True)
    (tmp_path / "model.safetensors").touch()
    assert locate_model("org/model") == tmp_path / "org" / "model"
    with pytest.raises(ModelError, match="is a file"):
        locate_model("model.safetensors")
    for name in ("./missing", "a/b/c", str(tmp_path / "missing"), ""):
        with pytest.raises(ModelError, match="no model folder"):
            locate_model(name)
    assert hub.requests == []
