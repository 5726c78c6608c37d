"""`inkstream chat`, and what `inkstream generate` does for chat models and for terminals."""

import io
import json
import os
import sys

import pexpect
import pytest

from inkstream import LanguageModel, load
from tests.support.cli import complaint_of, run_command
from tests.support.models import END_OF_TEXT
from tests.support.serving import PATIENCE_SECONDS

UP, LEFT = "\x1b[A", "\x1b[D"

# A model that shows what it was asked, after an escape sequence, and that never ends on "slow".
ECHO_PROGRAM = r"""
import threading
from inkstream import LanguageModel
from inkstream_cli import main

stream_chat = LanguageModel.stream_chat

def echo(model, messages, **fields):
    said = "/".join(message.text[:9] for message in messages if message.role != "assistant")
    for chunk in stream_chat(model, messages, regex=rf"\x1b\]0;{said}!", **fields):
        yield chunk
        if "!" in chunk.text and messages[-1].text == "slow":
            threading.Event().wait()

LanguageModel.stream_chat = echo
main()
"""


def test_a_conversation_on_a_terminal(chat_folder):
    arguments = ["-c", ECHO_PROGRAM, "chat", str(chat_folder), "--system=S", "--precision=32"]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    settings = {"env": environment, "encoding": "utf-8", "timeout": PATIENCE_SECONDS}
    with pexpect.spawn(sys.executable, arguments, **settings) as terminal:
        terminal.logfile_read = screen = io.StringIO()

        def enter(keys, expected):
            terminal.expect_exact("\x1b[?2004h")  # the line editor is listening
            terminal.send(keys)
            terminal.expect_exact(expected)

        enter(f"oe{LEFT}n\r", r"\x1b]0;S/one!")
        enter("slow\r", "S/one/slow!")
        terminal.sendintr()
        enter(f"{UP}{UP}\r", "S/one/slow/one!")
        enter("never\x03", "\x1b[?2004l")
        enter(f"{'long' * 150}\r", "Not sent: prompt is too long")
        enter("two\r", "S/one/slow/one/two!")
        enter("/clear\r", "starts again")
        enter("new\r", "S/new!")
        enter("\x04", pexpect.EOF)
        assert terminal.wait() == 0
    assert "\x1b]" not in screen.getvalue()


@pytest.fixture
def pipe_in(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_a_full_context_forgets_the_oldest_exchanges(chat_folder, pipe_in, monkeypatch, capsys):
    stream_chat, asked = LanguageModel.stream_chat, []

    def recording(model, messages, **fields):
        asked.append("".join(message.text[0] for message in messages))
        return stream_chat(model, messages, **fields)

    monkeypatch.setattr(LanguageModel, "stream_chat", recording)
    pipe_in(b"".join(digit * 100 + b"\r\n" for digit in (b"1", b"2", b"3")))
    outcome = run_command(capsys, "chat", chat_folder, "--system=S", "--regex=a")
    assert (outcome.status, outcome.out, asked) == (0, "a\n" * 3, ["S1", "S1a2", "S2a3"])
    assert "forgotten: 1" in outcome.err


@pytest.mark.parametrize("chat", [False, True])
def test_generate_reads_stdin(chat, chat_folder, pipe_in, capsys):
    with load(chat_folder) as model:
        expected = (model.chat if chat else model.generate)("né\nné", seed=1, max_new_tokens=30)
    pipe_in("\ufeffné\r\nné\r\n".encode())
    flags = ["--model", chat_folder, "--seed=1", "--max-new-tokens=30", *["--chat"] * chat]
    assert run_command(capsys, "generate", "-", *flags)[:2] == (0, f"{expected.text}\n")


@pytest.mark.parametrize(("prompt", "written"), [(1, 256), (400, 112), (510, 16)])
def test_the_default_length_hardly_slides_the_window(prompt, written, chat_folder, capsys):
    flags = ["--model", chat_folder, "--ignore-eos", "--logprobs=0"]
    assert run_command(capsys, "generate", "a" * prompt, *flags).out.count("\n") == written


def test_generate_says_why_a_chat_model_ends_at_once(chat_folder, capsys):
    command = ["generate", "Why?", "--model", chat_folder]
    assert "Add --chat" in run_command(capsys, *command, f"--logit-bias={END_OF_TEXT}=100").err
    assert not run_command(capsys, *command, "--min-new-tokens=20").err


def test_a_pipe_gets_the_exact_text_and_a_terminal_no_escape(chat_folder, monkeypatch, capsys):
    command = ["generate", "a", "--model", chat_folder, r"--regex=\x1b\[2J\r\x{9b}\t"]
    assert run_command(capsys, *command).out == "\x1b[2J\r\x9b\t\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run_command(capsys, *command).out == "\\x1b[2J\\x9b\t\n"


def test_generate_offers_the_tools_of_a_file(chat_folder, tmp_path, monkeypatch, capsys):
    stream_chat = LanguageModel.stream_chat
    monkeypatch.setattr(
        LanguageModel,
        "stream_chat",
        lambda *given, **fields: stream_chat(
            *given, tool_choice="required", parallel_tool_calls=False, **fields
        ),
    )
    file = tmp_path / "tools.json"
    command = ["generate", "a", "--model", chat_folder, "--tools", file, "--seed=1"]
    assert "Add --chat" in complaint_of(run_command(capsys, *command))
    assert "No such file" in complaint_of(run_command(capsys, *command, "--chat"))
    file.write_text('[{"type": "function", "function": {"name": "now"}}]', "utf-8-sig")
    call = json.loads(run_command(capsys, *command, "--chat").out)
    assert call["function"] == {"name": "now", "arguments": "{}"}
