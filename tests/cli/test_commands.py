"""`inkstream serve` and `inkstream generate`."""

import gc
import json
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
import torch
import uvicorn

from inkstream import GenerateOptions, InkstreamError, load
from inkstream_server.hosting.server import bind, listen, url_of
from tests.support.checkpoints import save_random
from tests.support.cli import complaint_of, run_command
from tests.support.http import client_of
from tests.support.serving import PATIENCE_SECONDS, wait_until

FLAGS = {
    "host": "localhost",
    "port": "0",
    "device": "cpu",
    "precision": "32",
    "threads": "1",
    "max-batch": "200",
    "max-queue": "5",
    "kv-cache-mb": "3",
    "api-key": "secret",
    "cors-origin": "https://Friend.example/",
    "prefix-cache": "off",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_random(folder)
    return folder


@pytest.fixture
def visit(monkeypatch):
    """Has `serve` stop once the function given has run, with a client of its server."""
    run = uvicorn.Server.run

    def visit(visitor):
        def run_until_visited(server, sockets):
            with ThreadPoolExecutor(1) as thread, client_of(url_of(*sockets)) as client:
                thread.submit(run, server, sockets)
                try:
                    wait_until(lambda: server.started)
                    visitor(client)
                finally:
                    server.should_exit = True

        monkeypatch.setattr(uvicorn.Server, "run", run_until_visited)

    yield visit
    gc.unfreeze()


@pytest.mark.parametrize("source", ["flags", "environment", "flags-over-environment"])
def test_serve_takes_each_setting(source, folder, visit, monkeypatch, capsys, caplog):
    arguments = (
        [] if source == "environment" else [folder, *(f"--{k}={v}" for k, v in FLAGS.items())]
    )
    for name, value in (FLAGS | {"model": str(folder)}).items() if source != "flags" else ():
        variable = f"INKSTREAM_{name.upper().replace('-', '_')}"
        monkeypatch.setenv(variable, "1" if arguments else value)
    seen, headers = [], {"Authorization": "Bearer secret", "Origin": "https://friend.example"}
    visit(lambda client: seen.extend([client.get("/info"), client.get("/info", headers=headers)]))

    assert run_command(capsys, "serve", *arguments).status == 0
    assert [response.status_code for response in seen] == [401, 200]
    info = seen[1].json()
    expected = {"model": str(folder), "device": "cpu", "precision": 32, "prefix_cache": False}
    assert info.items() >= expected.items()
    limits = {"max_batch": 200, "max_queue": 5, "kv_cache_tokens": 3 * 2**20 // (3 * 2 * 32 * 4)}
    assert info["limits"].items() >= limits.items()
    assert str(seen[1].url).removesuffix("/info") in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize("in_environment", [False, True])
def test_several_models_divide_the_kv_cache(in_environment, folder, visit, monkeypatch, capsys):
    entries, seen = [f"talk={folder}", str(folder)], []
    if in_environment:
        monkeypatch.setenv("INKSTREAM_MODEL", " ".join(entries))
    names = ["talk", str(folder)]
    visit(lambda client: seen.extend(client.get("/info", params={"model": n}) for n in names))
    flags = ["--port=0", "--device=cpu", "--precision=32", "--kv-cache-mb=6", "--max-batch=200"]
    assert run_command(capsys, "serve", *([] if in_environment else entries), *flags).status == 0
    assert [each.json()["model"] for each in seen] == names
    sizes = {each.json()["limits"]["kv_cache_tokens"] for each in seen}
    assert sizes == {3 * 2**20 // (3 * 2 * 32 * 4)}


def test_serve_as_a_process_answers_from_any_folder_and_ends_quietly(folder, tmp_path):
    command = [sys.executable, "-m", "inkstream_cli", "serve", folder, "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(filter(None, (re.search(r"http://\S+", line) for line in process.stderr)))
            with client_of(url[0]) as client:
                assert client.post("/generate", json={"prompt": "a"}).status_code == 200
                assert client.get("/info").json()["precision"] == 16
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=PATIENCE_SECONDS)[1]
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serve", "./no/such/folder", "--port=0"], "neither a folder nor a model"),
        (["serve", "EMPTY", "--port=0"], "has no config.json"),
        (["serve", "MODEL", "--port=0", "--api-key="], "--api-key is empty"),
        (["serve", "MODEL", "--port=0", "--cors-origin=friend.example"], "--cors-origin"),
        (["serve", "MODEL", "--port=0", "--cors-origin=https://a.example/app"], "--cors-origin"),
        (["generate", "a", "--model", "EMPTY"], "has no config.json"),
        (["generate", "a", "--model", "MODEL", "--temperature=-1"], "--temperature: "),
        (["generate", "a", "--model", "MODEL", "--top-p=nan"], "--top-p: "),
        (["generate", "a", "--model", "MODEL", "--logit-bias=999=1"], "--logit-bias"),
        (["generate", "a", "--model", "MODEL", "--logit-bias=1"], "--logit-bias as 50256=-100"),
        (["generate", "a", "--model", "MODEL", "--json-schema={"], "--json-schema is not valid"),
        (["generate", "a", "--model", "MODEL", "--threads=0"], "--threads: "),
        (["generate", "a" * 99, "--model", "MODEL", "--overflow=stop"], "set --overflow to"),
        (["generate", "a", "--model", "./no top_k `seed` here/"], "no top_k `seed` here"),
        (["serve", "MODEL", "--port=0", "--default=heat=1"], "--default: 'heat' is not"),
        (["serve", "MODEL", "--port=0", "--drain-seconds=inf"], "--drain-seconds: "),
        (["serve", "MODEL", "--port=0", "--chat-template=gone"], "chat template gone: No such"),
        (["generate", "a" * 90, "--model", "MODEL", "--overflow=error"], "context of 96"),
        (["generate", "\udcff", "--model", "MODEL"], "not valid Unicode"),
        pytest.param(
            ["serve", "MODEL", "--port=0", "--device=cuda"],
            "GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
    ids=ascii,
)
def test_a_mistake_ends_in_one_line(arguments, words, folder, tmp_path, visit, capsys):
    visit(lambda _: None)
    arguments = [{"MODEL": folder, "EMPTY": tmp_path}.get(each, each) for each in arguments]
    assert words in complaint_of(run_command(capsys, *arguments))


def test_a_blank_key_in_the_environment_does_not_open_the_server(
    folder, visit, monkeypatch, capsys
):
    visit(lambda _: None)
    for unsafe in ("", "a long pass phrase"):
        monkeypatch.setenv("INKSTREAM_API_KEY", unsafe)
        complaint = complaint_of(run_command(capsys, "serve", folder, "--port=0"))
        assert "INKSTREAM_API_KEY" in complaint


def test_a_port_in_use_is_reported_before_the_model_is_read(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        complaint = complaint_of(run_command(capsys, "serve", tmp_path, "--port", port))
    assert re.search(f"{port}.*in use.*--port", complaint)


def test_of_two_servers_that_load_at_once_the_slower_reports_the_port():
    with bind("127.0.0.1", 0) as faster, bind(*faster.getsockname()) as slower:
        listen(faster)
        with pytest.raises(InkstreamError, match="in use"):
            listen(slower)


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("--temperature 0 --max-new-tokens 40", {"temperature": 0, "max_new_tokens": 40}),
        ("--top-k 9 --repetition-penalty 2", {"top_k": 9, "repetition_penalty": 2}),
        (
            "--logit-bias 32=50 --logit-bias 33=50 --stop AAB --stop BBB",
            {"logit_bias": {32: 50, 33: 50}, "stop": ["AAB", "BBB"]},
        ),
    ],
)
def test_generate_prints_what_the_library_gives(folder, flags, fields, capsys):
    with load(folder) as model:
        expected = model.generate(
            "Hello", GenerateOptions(**{"max_new_tokens": 96 - 5} | fields), seed=4, logprobs=1
        )
    command = ["generate", "Hello", "--model", folder, "--seed=4", *flags.split()]
    assert run_command(capsys, *command)[:2] == (0, f"{expected.text}\n")
    lines = run_command(capsys, *command, "--logprobs=1").out.splitlines()
    assert list(map(json.loads, lines)) == list(map(asdict, expected.tokens))
