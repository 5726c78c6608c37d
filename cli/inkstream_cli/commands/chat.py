"""`inkstream chat`."""

import sys
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

import inkstream
from inkstream.chat.messages import ChatOptions, Message
from inkstream.errors import InkstreamError, RequestError
from inkstream.options import GenerateOptions
from inkstream.settings import DEFAULT_CHAT_MODEL
from inkstream_cli.flags import Flags, Given, ModelArgument, SoloLoadFlags, check_options
from inkstream_cli.replies import print_chunks
from inkstream_cli.terminal import remark, write

if TYPE_CHECKING:
    from inkstream import ChatChunk, LanguageModel

ANSWER_ROOM = 8
"""Old turns are forgotten so that an answer has at least one part in this many of the context."""

_SHOWN_DEFAULTS = {"max_new_tokens": "the whole turn", "overflow": "stop"} | dict.fromkeys(
    ("temperature", "top_k", "top_p", "min_p", "repetition_penalty"), "the model's"
)


def chat(
    model: ModelArgument = DEFAULT_CHAT_MODEL,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    *,
    fields: Annotated[
        Given,
        Flags(GenerateOptions, without=("logprobs",), shown_defaults=_SHOWN_DEFAULTS),
    ],
    loading: SoloLoadFlags,
) -> None:
    check_options(fields)
    with inkstream.load(model, max_batch=1, **loading) as loaded:
        loaded.require("generate")
        if loaded.tokenizer.chat_template is None:
            raise InkstreamError(
                f"{model} has no chat template. Choose a chat model such as {DEFAULT_CHAT_MODEL}, "
                "or give one with `chat_template`"
            )
        conversation = _Conversation(loaded, system, fields)
        for line in _typed_lines() if sys.stdin.isatty() else _piped_lines():
            match line.strip():
                case "/exit":
                    return
                case "/clear":
                    conversation.turns.clear()
                    remark("The conversation starts again.")
                case "":
                    pass
                case _:
                    try:
                        conversation.answer(line)
                    except RequestError as error:
                        if not sys.stdin.isatty():
                            raise
                        remark(f"Not sent: {error}")


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")


def _typed_lines() -> Iterator[str]:
    """The history stays in memory, so nothing that was typed is left on disk."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    remark("Ctrl-C ends an answer, /clear starts again, and Ctrl-D or /exit leaves.")
    session: PromptSession[str] = PromptSession("> ", output=create_output(always_prefer_tty=True))
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


class _Conversation:
    def __init__(self, model: "LanguageModel", system: str | None, fields: Given) -> None:
        self._model = model
        self._system = [] if system is None else [Message(role="system", content=system)]
        self._fields = fields
        self.turns: list[Message] = []

    def answer(self, text: str) -> None:
        """An interrupted answer is remembered as far as it was shown."""
        question, shown = Message(role="user", content=text), []

        def recording(chunks: Iterator["ChatChunk"]) -> Iterator["ChatChunk"]:
            for chunk in chunks:
                shown.append(chunk.text)
                yield chunk

        turns = self.turns
        try:
            while turns and not self._leaves_room([*self._system, *turns, question]):
                turns = turns[2:]
            messages = [*self._system, *turns, question]
            with closing(self._model.stream_chat(messages, **self._fields)) as chunks:
                print_chunks(recording(chunks))
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            write("\n")
        if shown:
            if forgotten := (len(self.turns) - len(turns)) // 2:
                remark(f"The context is full. Oldest exchanges forgotten: {forgotten}.")
            self.turns = [*turns, question, Message(role="assistant", content="".join(shown))]

    def _leaves_room(self, messages: list[Message]) -> bool:
        model = self._model
        prompt = model.chat_format.prepare(messages, ChatOptions(), GenerateOptions()).prompt
        held = min(model.context, model.engine.lengths.kv_tokens)
        return len(prompt) <= held - held // ANSWER_ROOM
