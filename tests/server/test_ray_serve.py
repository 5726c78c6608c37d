"""`serve run` with the example config, on a private Ray cluster that stays on loopback."""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from ipaddress import ip_address
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from pydantic import ValidationError

from inkstream import load
from inkstream.checkpoints.native import write_checkpoint
from inkstream.errors import EngineError, InkstreamError
from inkstream_server.hosting.server import bind
from inkstream_server.settings import MAX_BODY_BYTES
from tests.support.models import VARIANTS, byte_tokenizer, random_gpt, tiny_model
from tests.support.serving import PATIENCE_SECONDS, wait_until

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Ray's, of pydantic
    from inkstream_server.ray_serve import Arguments, Replica, build

EXAMPLE = Path(__file__).parents[2] / "deploy" / "ray.yaml"
MAX_BATCH = 8  # above the 5 requests that Ray would send to a replica by default
CONTEXT = 2**17
POLL_SECONDS = 0.05  # asking more often takes the CPU from replicas that are starting
ENDLESS = {"prompt": "a", "max_new_tokens": CONTEXT - 1, "ignore_eos": True, "stream": True}
SEEDED = {"prompt": "Once upon a time", "max_new_tokens": 40, "seed": 7, "logprobs": 0}

SERVE_RUN = """
import ray
from ray.cluster_utils import Cluster
from ray.serve.scripts import cli

def keep_replicas_on_loopback():
    # Each opens a gRPC port on every address, and Ray has no setting for that.
    from ray.serve._private import replica
    replica.add_port_to_grpc_server = lambda server, _: server.add_insecure_port("127.0.0.1:0")

node = dict(
    node_ip_address="127.0.0.1",
    gcs_server_port=0,
    dashboard_agent_listen_port=0,
    include_dashboard=False,
    num_cpus=2,
    num_gpus=0,
    resources={"TPU": 0},  # finding one would lead Ray to ask a cloud's metadata server
)
cluster = Cluster(initialize_head=True, head_node_args=node)
ray.init(cluster.address, runtime_env={"worker_process_setup_hook": keep_replicas_on_loopback})
cli(["run", "ray.yaml"])
"""


def offline_environment(home):
    # Without this file, Ray asks the clouds' metadata servers even when statistics are off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "INKSTREAM_WEIGHT_CACHE_DIR": str(home / "weights"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # or it reports that statistics are off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: no search for an outer address
        "INKSTREAM_API_KEY": "the-first-long-key the-second-long-key",
    }


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray") / "model"
    config = replace(VARIANTS["llama"], max_positions=CONTEXT)
    write_checkpoint(folder, random_gpt(config), byte_tokenizer())
    return folder


@pytest.fixture(scope="module")
def seeded_answer(model_folder):
    """From this process, which also compiles the kernels once for both replicas."""
    with load(model_folder, device="cpu") as model:
        return [(token.id, token.logprob) for token in model.generate(**SEEDED).tokens]


@pytest.fixture(scope="module")
def serve_run(model_folder, seeded_answer):
    config = yaml.safe_load(EXAMPLE.read_text())
    config["applications"][0]["args"] |= {
        "model": str(model_folder),
        "max_batch": MAX_BATCH,
        "max_queue": 0,
        "cors_origins": ["https://Friend.example/"],
    }
    config["applications"][0]["route_prefix"] = "/llm"
    with bind("127.0.0.1", 0) as free:
        port = config["http_options"]["port"] = free.getsockname()[1]
    # Ray's sockets need a shorter path than pytest's folders have.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        home = Path(folder)
        (home / "ray.yaml").write_text(yaml.safe_dump(config))
        command = [sys.executable, "-c", SERVE_RUN]
        with subprocess.Popen(command, env=offline_environment(home), cwd=home) as child:
            process = psutil.Process(child.pid)
            try:
                logs = home / "ray" / "session_latest" / "logs"
                yield SimpleNamespace(
                    process=process, url=f"http://127.0.0.1:{port}/llm", logs=logs
                )
            finally:
                for member in [process, *process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


@pytest.fixture(scope="module")
def client(serve_run):
    key = {"Authorization": "Bearer the-first-long-key"}
    with httpx.Client(
        base_url=serve_run.url, headers=key, timeout=PATIENCE_SECONDS, trust_env=False
    ) as client:

        def serves():
            time.sleep(POLL_SECONDS)
            assert serve_run.process.status() != psutil.STATUS_ZOMBIE, "serve run has ended"
            with suppress(httpx.ConnectError):
                return client.get("/health").is_success

        wait_until(serves)
        from_each_replica(lambda: client.get("/health"))
        yield client


def from_each_replica(request):
    responses = {}

    def both_have_answered():
        time.sleep(POLL_SECONDS)
        response = request().raise_for_status()
        responses[response.headers["x-replica"]] = response
        return len(responses) == 2

    wait_until(both_have_answered)
    return responses


def total(client, metric):
    return sum(
        sample.value
        for page in from_each_replica(lambda: client.get("/metrics")).values()
        for family in text_string_to_metric_families(page.text)
        for sample in family.samples
        if sample.name == f"inkstream_{metric}"
    )


@contextmanager
def ending_early(client):
    """The endless requests made inside must run in part only."""
    before = total(client, "generated_tokens_total")
    yield
    wait_until(lambda: total(client, "requests_running") == 0)
    assert 0 < total(client, "generated_tokens_total") - before < ENDLESS["max_new_tokens"]


def scores(response):
    return [(token["id"], token["logprob"]) for token in response.json()["tokens"]]


def test_tokens_arrive_as_they_are_made_and_a_disconnect_cancels_in_the_replica(client):
    with ending_early(client), client.stream("POST", "/generate", json=ENDLESS) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        chunks = list(islice(response.iter_text(), 10))
        assert [chunk[:12] for chunk in chunks] == ["event: token"] * 10


def test_a_disconnect_cancels_a_request_that_is_not_streamed(client):
    impatient = httpx.Timeout(PATIENCE_SECONDS, read=1)
    with ending_early(client), pytest.raises(httpx.ReadTimeout):
        client.post("/generate", json=ENDLESS | {"stream": False}, timeout=impatient)


def test_both_replicas_give_the_seeded_answer(client, seeded_answer):
    responses = from_each_replica(lambda: client.post("/generate", json=SEEDED))
    assert [scores(response) for response in responses.values()] == [seeded_answer] * 2


def test_both_batches_fill_and_the_next_request_gets_429(client):
    body = ENDLESS | {"max_new_tokens": CONTEXT // 2}
    with ending_early(client), ExitStack() as streams:
        admitted = []

        def batches_are_full():
            response = streams.enter_context(client.stream("POST", "/generate", json=body))
            if response.is_success:
                admitted.append(response)
            else:
                response.read()
            return len(admitted) == 2 * MAX_BATCH

        wait_until(batches_are_full)
        refused = client.post("/generate", json=SEEDED)
        assert (refused.status_code, "retry-after" in refused.headers) == (429, True)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer the-second-long-key"}, 200),
        ({"Authorization": "Bearer third"}, 401),
        ({"Authorization": ""}, 401),
        ({"Origin": "https://friend.example"}, 200),
        ({"Origin": "https://stranger.example"}, 403),
        ({"Origin": "https://own.example", "Host": "own.example"}, 200),
    ],
)
def test_keys_and_origins_are_checked(client, headers, status):
    assert client.post("/generate", json=SEEDED, headers=headers).status_code == status


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/generate", b"{", 422),
        ("/v1/completions", json.dumps({"prompt": "a", "temperature": -1}).encode(), 400),
        ("/generate", b" " * (MAX_BODY_BYTES + 1), 413),
        ("/nowhere", b"", 404),
    ],
    ids=["json", "option", "size", "path"],
)
def test_errors_keep_their_status_and_shape(client, path, body, status):
    response = client.post(path, content=body)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"type", "message", "param", "code"}


def test_a_request_has_one_id_and_one_line_in_its_replicas_log(client, serve_run):
    response = client.post("/generate", json=SEEDED)
    (name,) = response.headers.get_list("x-request-id")
    (log,) = serve_run.logs.glob(f"serve/replica_*{response.headers['x-replica']}.log")
    wait_until(lambda: f"id={name}" in log.read_text())
    assert sum(name in line for line in log.read_text().splitlines()) == 1


def test_the_playground_is_served(client):
    page = client.get("/", headers={"Authorization": ""}).raise_for_status()
    script = re.search(r'src="(.*\.js)"', page.text)[1]
    assert client.get(script).is_success


def test_every_socket_of_the_cluster_is_on_loopback(client, serve_run):
    addresses = set()
    for member in [serve_run.process, *serve_run.process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            addresses |= {end.laddr.ip.removeprefix("::ffff:") for end in member.net_connections()}
    assert {ip_address(address).is_loopback for address in addresses} == {True}


def test_a_killed_replica_is_passed_over_and_then_replaced(client, serve_run, seeded_answer):
    before = from_each_replica(lambda: client.get("/health")).keys()
    members = serve_run.process.children(recursive=True)
    victim = next(member for member in members if member.name().startswith("ray::ServeRep"))
    victim.kill()
    victim.wait(PATIENCE_SECONDS)
    for _ in range(10):
        assert scores(client.post("/generate", json=SEEDED).raise_for_status()) == seeded_answer
    after = from_each_replica(lambda: client.get("/health")).keys()
    assert len(before & after) == 1


def test_a_replica_loads_a_list_of_models(model_folder, monkeypatch):
    context = SimpleNamespace(get_assigned_resources=lambda: {"CPU": 1})
    monkeypatch.setattr("ray.get_runtime_context", lambda: context)
    monkeypatch.setattr("inkstream_server.ray_serve._log_through_ray", lambda: None)
    entries = [f"talk={model_folder}", str(model_folder)]
    models = Replica(Arguments(model=entries, precision=32, require_key=False))._models
    assert list(models) == ["talk", str(model_folder)]
    assert all(model.generate([1], max_new_tokens=1).tokens for model in models.values())


def test_a_replica_is_as_healthy_as_its_engine():
    replica = Replica.__new__(Replica)
    with tiny_model(device="cpu", precision=32) as model:
        replica._models = {"tiny": model}
        asyncio.run(replica.check_health())
    with pytest.raises(EngineError, match="stopped or is stuck"):
        asyncio.run(replica.check_health())


@pytest.mark.parametrize("keys", ["", " "])
def test_a_node_with_a_blank_key_never_serves(monkeypatch, keys):
    monkeypatch.setenv("INKSTREAM_API_KEY", keys)
    with pytest.raises(InkstreamError, match="INKSTREAM_API_KEY"):
        Arguments(require_key=False).settings()


def test_a_node_without_keys_serves_only_if_told_to_and_then_shares_no_prefixes(monkeypatch):
    monkeypatch.delenv("INKSTREAM_API_KEY", raising=False)
    with pytest.raises(InkstreamError, match="INKSTREAM_API_KEY"):
        Arguments().settings()
    assert not Arguments(require_key=False).settings().shares_prefixes
    assert Arguments(require_key=False, prefix_cache="on").settings().shares_prefixes


@pytest.mark.parametrize(("gpu", "batch"), [(False, 64), (True, 256)])
def test_resources_and_scaling_follow_the_arguments(gpu, batch):
    deployment = build(Arguments(cpus=3, gpu=gpu, max_replicas=5))._bound_deployment
    assert deployment.ray_actor_options == {"num_cpus": 3, "num_gpus": gpu}
    assert deployment.max_ongoing_requests > batch + 256
    scaling = deployment._deployment_config.autoscaling_config
    assert (scaling.max_replicas, scaling.target_ongoing_requests) == (5, batch / 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"api_key": "x"}, "api_key"),
        ({"threads": 2}, "Set gpu and cpus"),
        ({"defaults": {"top_p": 2}}, "top_p"),
        ({"cpus": 0}, "cpus"),
        ({"min_replicas": 2}, "max_replicas"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, cause):
    with pytest.raises(ValidationError, match=cause):
        Arguments(**arguments)
