"""`Chat`: the one way from a conversation to a prompt, a constraint and a reader."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from inkstream.chat.messages import ChatOptions, Message
from inkstream.chat.reader import Reader
from inkstream.chat.template import ChatTemplate
from inkstream.errors import RequestError
from inkstream.options import GenerateOptions
from inkstream.sampling.constraint import Constraint
from inkstream.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    constraint: Constraint | None
    reader: Callable[[int], Reader]


class Chat:
    def __init__(
        self, tokenizer: Tokenizer, template: str | None = None, context: int | None = None
    ) -> None:
        self._template = ChatTemplate(tokenizer, template)

    def prepare(
        self, messages: Sequence[Message], chat_options: ChatOptions, options: GenerateOptions
    ) -> Turn:
        if chat_options.tools:
            raise RequestError("tools is not supported", "tools")
        roles = {"developer": "system"}
        plain = [{"role": roles.get(m.role, m.role), "content": m.text} for m in messages]
        trim = self._template.adds_space and options.regex is None
        return Turn(self._template.encode(plain), None, lambda choice: Reader(trim))
