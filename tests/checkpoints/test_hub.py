"""Finding a model by name, against a stand-in for the hub on loopback."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import save_file

from inkstream import load
from inkstream.checkpoints.checkpoint import read_checkpoint
from inkstream.checkpoints.tokenizer import read_tokenizer
from inkstream.errors import CheckpointError
from tests.support.checkpoints import edit_json, save_random

NAME = "someone/tiny"
COMMIT = "c" * 40
REVISIONS = {"main": COMMIT, "v1": "1" * 40}


class HubHandler(BaseHTTPRequestHandler):
    """Offers the files of `server.folder` as the model `NAME`."""

    def respond(self):
        path = urlsplit(self.path).path
        self.server.requested.append(wanted := path.rpartition("/")[2])
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        commit = next(
            (sha for ref, sha in REVISIONS.items() if ref == wanted or sha in path), COMMIT
        )
        status, headers, body = 200, {"X-Repo-Commit": commit}, b""
        if NAME not in path:
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif (refusal := self.server.refusal) and refusal[0] in path:
            status, headers = refusal[1], {"X-Error-Code": refusal[2]}
        elif "/revision/" in path and wanted not in REVISIONS:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            body = json.dumps(tree).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode()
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
        server.folder, server.requested, server.refusal = tmp_path / "hub", [], None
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


def test_the_start_that_downloads_a_model_also_keeps_it_packed(hub, monkeypatch, tmp_path):
    load(NAME, device="cpu").close()
    hub.requested.clear()
    monkeypatch.delattr("inkstream.loading.model.pack_weights")
    with load(NAME, device="cpu") as model:
        assert model.card.revision == COMMIT
    with load(*tmp_path.glob("cache/*/snapshots/*"), device="cpu") as model:
        assert model.card.revision is None
    assert not hub.requested


def test_an_interrupted_download_is_completed(hub, tmp_path):
    read_checkpoint(NAME)
    (shard,) = tmp_path.glob("cache/*/snapshots/*/model-00002-*")
    shard.resolve().unlink()
    shard.unlink()
    hub.requested.clear()
    read_checkpoint(NAME)
    assert fetched_weights(hub) == {shard.name}


@pytest.mark.parametrize(
    ("file", "change"),
    [("config.json", {"model_type": "t5"}), ("tokenizer.json", {"decoder": None})],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, file, change):
    edit_json(hub.folder / file, **change)
    with pytest.raises(CheckpointError, match="is not supported"):
        read_checkpoint(NAME)
    assert not fetched_weights(hub)


def test_a_model_with_only_a_pickle_is_refused_for_that(hub):
    for path in hub.folder.glob("model*"):
        path.unlink()
    (hub.folder / "pytorch_model.bin").write_text("a pickle")
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin is a pickle"):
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


@pytest.mark.parametrize(
    ("where", "status", "code", "message"),
    [
        ("/api/", 401, "GatedRepo", "is gated.*HF_TOKEN"),
        ("/resolve/", 401, "GatedRepo", "is gated.*HF_TOKEN"),
        (".safetensors", 403, "GatedRepo", "is gated.*HF_TOKEN"),
        ("/resolve/", 403, "", "refused access.*HF_TOKEN"),
        ("/api/", 429, "", "rate limit.*Wait"),
        ("/resolve/", 429, "", "rate limit.*Wait"),
    ],
)
def test_a_refusal_by_the_hub_gives_its_cause(hub, monkeypatch, where, status, code, message):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # the client waits and tries again
    hub.refusal = (where, status, code)
    with pytest.raises(CheckpointError, match=message):
        read_checkpoint(NAME)


def test_being_offline_is_one_line(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"\A.*could not be downloaded.*network.*\Z"):
        read_checkpoint(NAME)


def test_a_tokenizer_is_read_without_the_weights(hub):
    edit_json(hub.folder / "config.json", model_type="t5")
    assert len(read_tokenizer(NAME).encode("abc")) == 3
    assert not fetched_weights(hub)


def test_a_revision_is_resolved_and_then_needs_no_network(hub):
    names = {NAME: COMMIT, f"{NAME}@v1": REVISIONS["v1"], f"{NAME}@{COMMIT}": COMMIT}
    for _ in ("downloaded", "cached"):
        hub.requested.clear()
        assert {name: read_checkpoint(name).revision for name in names} == names
    assert not hub.requested
    assert read_checkpoint(hub.folder).revision is None
    with load(f"{NAME}@v1", precision=32) as model:
        assert model.card.revision == REVISIONS["v1"]
    with pytest.raises(CheckpointError, match="has no revision 'v2'"):
        read_checkpoint(f"{NAME}@v2")


def test_a_cache_that_lacks_the_chat_template_is_completed(hub, tmp_path, monkeypatch):
    (hub.folder / "chat_template.jinja").write_text("a template")
    for path in hub.folder.iterdir():
        if path.suffix != ".jinja":
            hf_hub_download(NAME, path.name)  # one at a time, so the cache has no list of files
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert read_checkpoint(NAME).revision == COMMIT
    hub.requested.clear()
    assert read_checkpoint(NAME).tokenizer.chat_template == "a template"
    assert not fetched_weights(hub)

    next(tmp_path.glob("cache/*/snapshots/*/chat_template.jinja")).resolve().unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja is not in the cache"):
        read_checkpoint(NAME)


def test_a_repository_of_gguf_files_is_refused_for_that(hub):
    for path in hub.folder.iterdir():
        path.unlink()
    (hub.folder / "tiny-Q8_0.gguf").write_text("GGUF")
    with pytest.raises(CheckpointError, match=f"{NAME} has no config.json. GGUF is not read"):
        read_checkpoint(NAME)
    assert "tiny-Q8_0.gguf" not in hub.requested


def test_an_adapter_finds_its_base_on_the_hub_at_its_revision(hub, tmp_path):
    settings = {"peft_type": "LORA", "base_model_name_or_path": NAME, "revision": "v1"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    norm = {"base_model.model.transformer.ln_f.bias": torch.ones(32)}
    save_file(norm, tmp_path / "adapter_model.safetensors")
    assert read_checkpoint(tmp_path).weights["ln_final.bias"].tolist() == [1] * 32
    assert [path.name for path in tmp_path.glob("cache/*/snapshots/*")] == [REVISIONS["v1"]]


def test_an_adapter_on_the_hub_is_downloaded(hub, tmp_path):
    base = hub.folder.rename(tmp_path / "base")
    hub.folder.mkdir()
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(base)}
    (hub.folder / "adapter_config.json").write_text(json.dumps(settings))
    norm = {"base_model.model.transformer.ln_f.bias": torch.ones(32)}
    save_file(norm, hub.folder / "adapter_model.safetensors")
    checkpoint = read_checkpoint(NAME)
    assert (checkpoint.revision, checkpoint.weights["ln_final.bias"].tolist()) == (COMMIT, [1] * 32)
