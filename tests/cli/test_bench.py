"""`inkstream bench` against a real server, and its arithmetic against a scripted one."""

import asyncio
import json
import socket
from dataclasses import astuple, replace

import pytest

from inkstream import load
from inkstream.errors import InkstreamError
from inkstream_cli.benchmarking import measure
from inkstream_cli.benchmarking.connection import Reply
from inkstream_cli.benchmarking.prompter import Prompter
from inkstream_cli.benchmarking.questions import QUESTIONS
from inkstream_cli.benchmarking.workloads import WORKLOADS, Workload
from inkstream_server.hosting.server import url_of
from tests.support.chat import chat_tokenizer
from tests.support.checkpoints import save_random
from tests.support.cli import complaint_of, run_command
from tests.support.serving import serving


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_random(folder, n_positions=1024, n_layer=1)
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    with load(folder) as model:
        yield model


@pytest.fixture(scope="module")
def url(model):
    with serving(model, api_keys=("key",)) as url:
        yield url


@pytest.fixture
def bench(model, tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text(str(list(range(2000))))
    common = ["--model", model.name, "--text", text, "--api=generate", "--api-key=key"]
    return lambda url, *arguments: run_command(capsys, "bench", url, *common, *arguments)


def test_every_workload_is_measured(bench, url):
    outcome = bench(url, "--json")
    results = json.loads(outcome.out)
    assert (outcome.status, list(results)) == (0, list(WORKLOADS))
    for figures in results.values():
        assert figures["tokens_per_second"] > 0
        assert 0 < figures["first_token_ms"] <= figures["first_token_p99_ms"]
        assert figures["between_tokens_ms"] <= figures["longest_pause_ms"]


def test_a_model_with_no_template_is_not_asked_to_chat(bench, url, tmp_path):
    save_random(tmp_path, n_layer=1)
    outcome = bench(url, "--json", "--small", "--model", tmp_path)
    assert list(json.loads(outcome.out)) == ["solo", "crowd", "long"]
    assert "no chat template" in complaint_of(bench(url, "--workload=chat", "--model", tmp_path))
    assert "no small workload" in complaint_of(bench(url, "--workload=prefix", "--small"))


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_run_has_the_same_prompts_for_everyone_and_the_next_has_others(name):
    def prompts(run):
        return Prompter(chat_tokenizer(), str(list(range(2000)))).prompts(WORKLOADS[name], run)

    assert prompts(1) == prompts(1)
    assert len(prompts(1)) == WORKLOADS[name].requests
    assert not [prompt for prompt in prompts(1) if prompt in prompts(2)]


def test_every_question_goes_through_the_template_before_any_comes_again():
    tokenizer = chat_tokenizer()
    prompter, runs = Prompter(tokenizer, ""), range(5, 5 + len(QUESTIONS) // 3)
    asked = [prompt for run in runs for prompt in prompter.prompts(WORKLOADS["chat"], run)]
    assert sorted(map(tokenizer.decode, asked)) == sorted(
        f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n" for question in QUESTIONS
    )


@pytest.mark.parametrize("api", ["generate", "openai"])
def test_the_table_has_the_chosen_workload(bench, url, api):
    rows = bench(f"{url}/", "--workload=long", f"--api={api}").out.strip().splitlines()
    name, *figures = rows[-1].split()
    assert (name, len(figures)) == ("long", 6)


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--api-key=wrong", "answered 401"),
        ("--workload=sprint", "no workload is called 'sprint'"),
        ("--text=no-such-file", "cannot read no-such-file"),
    ],
)
def test_a_mistake_ends_in_one_line(bench, url, argument, words):
    assert words in complaint_of(bench(url, argument))


def test_a_server_that_is_not_there_is_one_line(bench):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert "cannot connect" in complaint_of(bench(url_of(silent)))
        assert "http://" in complaint_of(bench(url_of(silent).removeprefix("http://")))


def test_figures_come_from_when_tokens_arrive_and_the_count_must_be_right(monkeypatch):
    token = b'data: {"choices": [{"text": "a", "finish_reason": null}]}\n\n'
    closing = {"choices": [{"text": "", "finish_reason": "length"}]}
    closing = (
        f"data: {json.dumps(closing | {'usage': {'completion_tokens': 3}})}\n\ndata: [DONE]\n\n"
    )
    chunks = [(10.5, token + token[:9]), (10.6, token[9:]), (11.0, token), (99, closing.encode())]

    async def post(*_):
        return Reply(sent_at=10.0, status=200, chunks=chunks)

    def run(workload):
        return asyncio.run(measure.measure(measure.Target("", "openai", ""), workload, [0] * 99))

    monkeypatch.setattr(measure, "post", post)
    workload = Workload(clients=1, requests=1, prompt_tokens=2, new_tokens=3)
    assert astuple(run(workload)) == pytest.approx((3, 500, 500, 250, 397, 400))
    with pytest.raises(InkstreamError, match="3 tokens instead of 4"):
        run(replace(workload, new_tokens=4))
