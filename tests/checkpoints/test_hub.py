"""Finding a model by name, against a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.checkpoints.tokenizer import read_tokenizer
from inkstream.errors import CheckpointError
from tests.support.checkpoints import edit_json, save_random

NAME = "someone/tiny"
COMMIT = "c" * 40


class HubHandler(BaseHTTPRequestHandler):
    """Offers the files of `server.folder` as the model `NAME`."""

    def respond(self):
        path = urlsplit(self.path).path
        self.server.requested.append(wanted := path.rpartition("/")[2])
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
        if self.server.error_code or NAME not in path:
            status, headers = 401, {"X-Error-Code": self.server.error_code or "RepoNotFound"}
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            body = json.dumps(tree).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        elif body := files.get(wanted, b""):
            headers["ETag"] = digest(body)
        else:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_GET = do_HEAD = respond  # noqa: N815

    def log_message(self, *_):
        """Keep quiet."""


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.folder, server.requested, server.error_code = tmp_path / "hub", [], None
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        save_random(server.folder, max_shard_size="100KB")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def fetched_weights(hub):
    return {name for name in hub.requested if name.endswith((".safetensors", ".bin"))}


def test_a_model_is_downloaded_once_and_then_needs_no_network(hub):
    shards = {path.name for path in hub.folder.glob("*.safetensors")}
    for unwanted in ("pytorch_model.bin", "consolidated.safetensors"):
        (hub.folder / unwanted).write_text("large")
    assert read_checkpoint(NAME).config == read_checkpoint(hub.folder).config
    assert fetched_weights(hub) == shards
    hub.requested.clear()
    read_checkpoint(NAME)
    assert not hub.requested


def test_an_interrupted_download_is_completed(hub, tmp_path):
    read_checkpoint(NAME)
    (shard,) = tmp_path.glob("cache/*/snapshots/*/model-00002-*")
    shard.resolve().unlink()
    shard.unlink()
    hub.requested.clear()
    read_checkpoint(NAME)
    assert fetched_weights(hub) == {shard.name}


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    edit_json(hub.folder / "config.json", model_type="t5")
    with pytest.raises(CheckpointError, match="'t5' is not supported"):
        read_checkpoint(NAME)
    assert not fetched_weights(hub)


def test_a_model_with_only_a_pickle_is_refused_for_that(hub):
    for path in hub.folder.glob("model*"):
        path.unlink()
    (hub.folder / "pytorch_model.bin").write_text("a pickle")
    with pytest.raises(CheckpointError, match=r"has no model\.safetensors"):
        read_checkpoint(NAME)


@pytest.mark.parametrize(
    "name",
    ["someone/else", "./no/such/folder", "~no-such-user/model", "x" * 300],
    ids=lambda n: n[:20],
)
def test_an_unknown_name_is_refused(hub, name):
    with pytest.raises(CheckpointError, match="neither a folder nor a model"):
        read_checkpoint(name)


def test_a_file_is_refused(hub):
    with pytest.raises(CheckpointError, match="is a file"):
        read_checkpoint(hub.folder / "config.json")


def test_a_gated_model_says_how_to_get_in(hub):
    hub.error_code = "GatedRepo"
    with pytest.raises(CheckpointError, match=r"is gated.*HF_TOKEN"):
        read_checkpoint(NAME)


def test_being_offline_is_one_line(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"\A.*could not be downloaded.*network.*\Z"):
        read_checkpoint(NAME)


def test_a_tokenizer_is_read_without_the_weights(hub):
    edit_json(hub.folder / "config.json", model_type="t5")
    assert len(read_tokenizer(NAME).encode("abc")) == 3
    assert not fetched_weights(hub)
