"""From one sequence's tokens to deltas, and to the reply that they add up to.

The engine's text lags the ids while it may be the start of a stop string, and leaves special
tokens out. So the reader decodes the ids itself, and parses a token once the engine has shown it.
"""

import codecs
import hashlib
import json
from collections import deque
from contextlib import suppress
from dataclasses import asdict

from inkstream.chat.calls import CallParser
from inkstream.chat.messages import FunctionCall, ToolCall
from inkstream.chat.outline import Outline, Section
from inkstream.chat.plan import Plan
from inkstream.chat.replies import (
    ArgumentsDelta,
    CallStart,
    ChatUsage,
    Delta,
    ReasoningDelta,
    Reply,
    TextDelta,
)
from inkstream.chat.scores import Scores
from inkstream.results import Completion, Token
from inkstream.text.tokenizer import Tokenizer


class Reader:
    """`identity` makes the ids of calls. With `scored`, the text comes with its logprobs."""

    def __init__(self, tokenizer: Tokenizer, plan: Plan, identity: bytes, scored: bool) -> None:
        self._tokenizer = tokenizer
        self._plan = plan
        self._identity = identity
        self._texts = plan.symbols.texts(plan.silent)
        self._scores = Scores(tokenizer, self._texts) if scored else None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unshown: deque[tuple[str, int]] = deque()  # each token's text and its length as shown
        self._shown = ""  # text from the engine that no whole token accounts for yet
        self._tokens = self._reasoning_tokens = self._call_count = 0
        self._deltas: list[Delta] = []
        self._sent = 0
        self._outline = Outline(plan.layout, self._on_reasoning, self._on_text)
        self._calls = plan.tools and CallParser(
            self._outline.cursor, plan.tools, plan.symbols, self._on_name, self._on_arguments
        )
        self._call_parsing = self._calls.parse() if self._calls else iter(())

    def feed(self, token: Token) -> list[Delta]:
        self._read(token)
        return self._new_deltas()

    def finish(self, completion: Completion) -> tuple[list[Delta], Reply]:
        """The last deltas, and the reply. Tokens that were not fed are read first."""
        for token in completion.tokens[self._tokens :]:
            self._read(token)
        self._parse(self._shown)
        if self._outline.section is Section.REASONING:
            self._reasoning_tokens += len(self._unshown)
        if self._outline.section is not Section.CALLS:
            self._outline.feed("", last=True)
        self._end_text()
        return self._new_deltas(), self._reply(completion)

    def _read(self, token: Token) -> None:
        self._tokens += 1
        silent = token.id in self._plan.silent
        shown = "" if silent else self._decoder.decode(self._tokenizer.token_bytes(token.id))
        text = shown
        if symbol := self._plan.symbols.of_token.get(token.id):
            text = shown.removesuffix(self._texts[ord(symbol)]) + symbol
        if self._scores and not silent:
            self._scores.add(token, text)
        elif self._scores:
            self._scores.skip(text)
        self._unshown.append((text, len(shown)))
        self._shown += token.text
        while self._unshown and self._unshown[0][1] <= len(self._shown):
            text, length = self._unshown.popleft()
            self._shown, before = self._shown[length:], self._outline.section
            self._parse(text)
            self._reasoning_tokens += Section.REASONING in (before, self._outline.section)

    def _parse(self, text: str) -> None:
        self._outline.feed(text)
        if self._outline.section is Section.CALLS:
            next(self._call_parsing, None)

    def _on_reasoning(self, text: str) -> None:
        self._add(ReasoningDelta(text.translate(self._texts)))

    def _on_text(self, text: str) -> None:
        end = self._outline.cursor.position
        logprobs = self._scores.extend(end - len(text), end) if self._scores else []
        self._add(TextDelta(text.translate(self._texts), logprobs))

    def _end_text(self) -> None:
        if self._scores and (logprobs := self._scores.rest()):
            self._deltas.append(TextDelta("", logprobs))

    def _on_name(self, name: str) -> None:
        self._end_text()
        index = self._call_count
        self._call_count += 1
        digest = hashlib.blake2b(b"%b %d" % (self._identity, index), digest_size=12)
        self._deltas.append(CallStart(index, f"call_{digest.hexdigest()}", name))

    def _on_arguments(self, text: str) -> None:
        last = self._deltas[-1]
        if len(self._deltas) > self._sent and isinstance(last, ArgumentsDelta):
            last.text += text
        else:
            self._add(ArgumentsDelta(self._call_count - 1, text))

    def _add(self, delta: ReasoningDelta | TextDelta | ArgumentsDelta) -> None:
        if delta.text:
            self._deltas.append(delta)

    def _new_deltas(self) -> list[Delta]:
        deltas, self._sent = self._deltas[self._sent :], len(self._deltas)
        return deltas

    def _reply(self, completion: Completion) -> Reply:
        texts = [delta for delta in self._deltas if isinstance(delta, TextDelta)]
        thoughts = [delta.text for delta in self._deltas if isinstance(delta, ReasoningDelta)]
        reply = Reply(
            "".join(delta.text for delta in texts),
            "".join(thoughts) or None,
            self._tool_calls(),
            completion.finish_reason,
            completion.seed,
            ChatUsage(**asdict(completion.usage), reasoning_tokens=self._reasoning_tokens),
            [score for delta in texts for score in delta.logprobs] if self._scores else None,
        )
        if self._calls and self._outline.section is Section.CALLS:
            whole = self._calls.between_calls and reply.finish_reason != "length"
            reply.finish_reason = "tool_calls" if whole else "length"
        self._check(reply)
        return reply

    def _tool_calls(self) -> list[ToolCall]:
        calls: list[tuple[CallStart, list[str]]] = []
        for delta in self._deltas:
            if isinstance(delta, CallStart):
                calls.append((delta, []))
            elif isinstance(delta, ArgumentsDelta):
                calls[-1][1].append(delta.text)
        return [
            ToolCall(id=start.id, function=FunctionCall(name=start.name, arguments="".join(pieces)))
            for start, pieces in calls
        ]

    def _check(self, reply: Reply) -> None:
        """Some keywords of a schema can be checked only on the finished value."""
        tools, schema = self._plan.tools, self._plan.schema
        if tools and reply.finish_reason == "tool_calls":
            for call in reply.tool_calls:
                tools.schemas[call.function.name].check(call.function.arguments)
        elif schema and reply.finish_reason != "length":
            with suppress(json.JSONDecodeError):  # a stop string has cut it short
                json.loads(reply.text)
                schema.check(reply.text)
