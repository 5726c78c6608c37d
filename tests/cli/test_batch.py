"""`inkstream batch`."""

import fcntl
import json
import subprocess
import sys

import pytest

from inkstream import load
from tests.support.cli import complaint_of, run_command
from tests.support.serving import wait_until

HELLO = [{"role": "user", "content": "Hello"}]


def lines_of(count):
    rows = (
        {"id": n, "prompt": f"né {n}", "seed": n, "max_new_tokens": 1 + n % 9} for n in range(count)
    )
    return "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)


def answers_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def texts_in(path):
    return [(answer["id"], answer["text"]) for answer in answers_in(path)]


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text(lines_of(3))
    return source


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(source, out, chat_folder, capsys):
    command = ["batch", source, "--out", out, "--model", chat_folder]
    return lambda *flags: run_command(capsys, *command, *flags)


def test_each_row_gets_the_librarys_answer_or_an_error_in_order(batch, source, out, chat_folder):
    bad = {
        '{"prompt": "a"': "not valid JSON",
        '["a"]': "one JSON object",
        '{"id": 1.5, "prompt": "a"}': "id must be",
        '{"prompt": "a", "temprature": 1}': "did you mean 'temperature'",
        '{"prompt": "\\ud800"}': "nicode",
        '{"prompt": [99999]}': "prompt",
        '{"prompt": "a", "regex": "("}': "regex",
        "[" * 100_000: "not valid JSON",
        json.dumps({"prompt": "a" * 600}): "too long",
        json.dumps({"messages": HELLO, "n": 2}): "n must be 1",
    }
    first = {"id": "slow", "prompt": "a", "max_new_tokens": 200, "ignore_eos": True}
    first |= {"model": "any", "stream": True}
    last = {"id": 7, "messages": HELLO, "max_tokens": 9, "logprobs": True}
    source.write_text("\n".join([json.dumps(first), "", *bad, json.dumps(last)]))
    outcome = batch("--default=seed=5")
    assert outcome.status == 0
    assert f"With an error: {len(bad)}" in outcome.err
    slow, *errors, chat = answers_in(out)
    with load(chat_folder) as model:
        assert slow["text"] == model.generate("a", seed=5, max_new_tokens=200, ignore_eos=True).text
        assert chat["text"] == model.chat(HELLO, seed=5, max_new_tokens=9).text
    assert (slow["id"], slow["usage"]["completion_tokens"], chat["id"]) == ("slow", 200, 7)
    for line, (error, words) in enumerate(zip(errors, bad.values(), strict=True), 3):
        assert (error["line"], "text" in error) == (line, False)
        assert words in error["error"]["message"]


def test_a_killed_run_resumes_with_nothing_lost_or_repeated(batch, source, out, chat_folder):
    source.write_text(lines_of(1000))
    command = [sys.executable, "-m", "inkstream_cli", "batch", source, "--out", out]
    with subprocess.Popen([*command, "--model", chat_folder, "--max-batch=1"]) as process:
        try:
            wait_until(lambda: out.exists() and out.stat().st_size > 2000)
        finally:
            process.kill()
    whole_lines = out.read_bytes().rpartition(b"\n")[0]
    assert 0 < whole_lines.count(b"\n") < 999
    out.write_bytes(whole_lines + b'\n{"id": 9')  # as if it died inside a write
    assert batch().status == 0
    assert out.read_bytes().startswith(whole_lines)
    resumed = texts_in(out)
    assert batch("--overwrite").status == 0
    assert resumed == texts_in(out)
    assert [name for name, _ in resumed] == list(range(1000))


def test_an_output_is_never_mixed_with_another_job_or_lost(batch, source, out):
    def refusal(*flags):
        before = out.read_bytes()
        complaint = complaint_of(batch(*flags))
        assert out.read_bytes() == before
        return complaint

    out.write_text("my notes")
    assert "exists already. Start again with --overwrite" in refusal()
    assert "neither a folder" in refusal("--overwrite", "--model=./no/such/model")
    assert batch("--overwrite").status == 0
    assert "another --default" in refusal("--default=temperature=0")
    assert "another --precision" in refusal("--precision=8")
    assert "other than the input" in refusal("--out", source, "--overwrite")
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another batch" in refusal("--overwrite")
    out.write_text("".join(out.read_text().splitlines(keepends=True)[1:]))
    assert "edited at line 1" in refusal()
    source.write_text(lines_of(3).replace("né 2", "ne 2"))
    assert "another input" in refusal()


def test_files_as_people_save_them(batch, source, out):
    batch()
    expected = texts_in(out)
    for encoding, line_end in [("utf-8-sig", "\r\n"), ("utf-8", "\r"), ("utf-8", " \n\n\ufeff")]:
        source.write_text(lines_of(3).replace("\n", line_end), encoding)
        assert (batch("--overwrite").status, texts_in(out)) == (0, expected)
    for encoding in ("utf-16", "cp1252"):
        source.write_text(lines_of(3), encoding)
        assert f"line 1 of {source} is not UTF-8" in complaint_of(batch("--overwrite"))
    source.write_text("prompt,seed\na,1\n")
    assert "every row has failed" in complaint_of(batch("--overwrite"))
