import re

import pytest

from inkstream.checkpoints.native import write_checkpoint
from inkstream.engine.engine import Engine
from tests.support.cli import complaint_of, run_command
from tests.support.models import byte_tokenizer, random_gpt


@pytest.fixture
def benchmark(tmp_path, capsys):
    write_checkpoint(tmp_path, random_gpt(), byte_tokenizer())
    arguments = ["generate", "a prompt of several pages " * 4, f"--model={tmp_path}", "--benchmark"]
    return lambda *flags: run_command(capsys, *arguments, *flags)


def test_both_rates_are_shown_for_the_same_tokens(benchmark, monkeypatch):
    submit, runs = Engine.submit, []

    def recording_submit(engine, prompt, options, *others, **named):
        future = submit(engine, prompt, options, *others, **named)
        runs.append((options.use_cache, future))
        return future

    monkeypatch.setattr(Engine, "submit", recording_submit)
    output = benchmark("--max-new-tokens=24").out
    rows = re.findall(r"^(with|without) cache +24 +[\d.]+ +([\d.]+)$", output, re.MULTILINE)
    assert [label for label, _ in rows] == ["with", "without"]
    ratio = float(re.search(r"([\d.]+)x as fast, and gives the same tokens", output)[1])
    assert ratio == pytest.approx(float(rows[0][1]) / float(rows[1][1]), rel=0.05, abs=0.06)
    timed = [(use_cache, future.result().usage.cached_tokens) for use_cache, future in runs[-2:]]
    assert timed == [(True, 0), (False, 0)]


@pytest.mark.parametrize("flag", ["--no-use-cache", "--logprobs=1", "--max-new-tokens=0"])
def test_a_flag_that_it_could_not_honour_is_refused(benchmark, flag):
    assert flag.partition("=")[0] in complaint_of(benchmark(flag))
