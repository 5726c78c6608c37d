"""A response and its output items, whole or as events."""

import time
from itertools import count
from typing import cast
from uuid import uuid4

from msgspec import Raw

from inkstream.chat.replies import Reply, ScoredToken, TextDelta
from inkstream.errors import RequestError
from inkstream.options import GenerateOptions
from inkstream.text.tokenizer import Tokenizer
from inkstream_server.api.blocks import Block, BlockEvents, Piece, blocks_of
from inkstream_server.api.bodies import Fields
from inkstream_server.api.openai.answers import scored_entries
from inkstream_server.api.openai.responses.requests import ResponsesBody
from inkstream_server.http.errors import HttpError, error_body
from inkstream_server.http.wire import encode, event
from inkstream_server.serving.chat_job import ChatJob

_ECHOED = {"instructions", "metadata", "text", "reasoning", "top_logprobs", "max_output_tokens"}
_ECHOED |= {"tools", "tool_choice", "parallel_tool_calls"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


def echo_of(body: ResponsesBody) -> Fields:
    """The fields that a response repeats, encoded once and before any work is done."""
    echo = {}
    for name in sorted(_ECHOED):
        try:
            echo[name] = Raw(encode(body.model_dump(include={name}, by_alias=True)[name]))
        except UnicodeEncodeError:
            raise RequestError(f"{name} has a lone surrogate, which is not text", name) from None
    return echo


class Answer:
    def __init__(
        self, model: str, echo: Fields, options: GenerateOptions, tokenizer: Tokenizer
    ) -> None:
        self._id = uuid4().hex
        self._tokenizer = tokenizer
        self.started: Fields = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            "temperature": options.temperature,
            "top_p": options.top_p,
            "truncation": "disabled",
            **echo,
        }

    def finished(self, reply: Reply) -> Fields:
        usage = reply.usage
        ending: Fields = {"status": "completed", "completed_at": int(time.time())}
        if reply.finish_reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self.started | {
            **ending,
            "output": [self.item(index, block) for index, block in enumerate(blocks_of(reply))],
            "seed": reply.seed,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def item(self, index: int, block: Block) -> Fields:
        item = {
            "id": f"{_ID_PREFIXES[block.kind]}_{self._id}{index:02x}",
            "status": "incomplete" if block.cut_off else "completed",
        }
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        if block.kind == "reasoning":
            part: Fields = {"type": "reasoning_text", "text": block.text}
            return {"type": "reasoning", **item, "summary": [], "content": [part]}
        part = {"type": "output_text", "text": block.text, "annotations": []}
        part["logprobs"] = scored_entries(block.logprobs, self._tokenizer)
        return {"type": "message", **item, "role": "assistant", "content": [part]}


def _streamed_score(token: ScoredToken) -> Fields:
    top = [{"token": other.text, "logprob": other.logprob} for other in token.top_logprobs]
    return {"token": token.text, "logprob": token.logprob, "top_logprobs": top}


class ResponseEvents(BlockEvents):
    def __init__(self, chat: ChatJob, answer: Answer) -> None:
        super().__init__(chat)
        self._answer = answer
        self._numbers = count()
        self._index = -1  # of the open item
        self._place: Fields = {}  # how the events inside that item name it

    def opening(self) -> bytes:
        kinds = ("response.created", "response.in_progress")
        return b"".join(self._event(kind, response=self._answer.started) for kind in kinds)

    def begin(self, block: Block) -> bytes:
        self._index = index = self._index + 1
        item: Fields = self._answer.item(index, block) | {"status": "in_progress"}
        self._place = {"item_id": item["id"], "output_index": index}
        if block.kind == "call":
            return self._event("response.output_item.added", output_index=index, item=item)
        self._place["content_index"] = 0
        part = item["content"].pop()
        events = self._event("response.output_item.added", output_index=index, item=item)
        return events + self._event("response.content_part.added", **self._place, part=part)

    def extend(self, block: Block, piece: Piece) -> bytes:
        fields = self._place | {"delta": piece.text}
        if isinstance(piece, TextDelta):
            fields["logprobs"] = [_streamed_score(token) for token in piece.logprobs]
        return self._event(f"{_EVENT_STEMS[block.kind]}.delta", **fields)

    def end(self, block: Block) -> bytes:
        item, events = self._answer.item(self._index, block), b""
        done = f"{_EVENT_STEMS[block.kind]}.done"
        if block.kind != "call":
            fields = self._place | {"text": block.text}
            if block.kind == "text":
                fields["logprobs"] = [_streamed_score(token) for token in block.logprobs]
            events = self._event(done, **fields)
            part = item["content"][0]
            events += self._event("response.content_part.done", **self._place, part=part)
        elif not block.cut_off:  # clients take this event as their cue to run the tool
            events = self._event(done, **self._place, name=block.name, arguments=block.text)
        return events + self._event(
            "response.output_item.done", output_index=self._index, item=item
        )

    def closing(self, reply: Reply) -> bytes:
        response = self._answer.finished(reply)
        return self._event(f"response.{response['status']}", response=response)

    def error(self, error: HttpError) -> bytes:
        """OpenAI's client raises only for an event that has the key `error`."""
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        code = "rate_limit_exceeded" if error.status == 429 else code
        failure = {"code": code, "message": error.message, "param": error.param}
        failed = self._answer.started | {"status": "failed", "error": failure}
        events = self._event("error", **failure, **cast(Fields, error_body(error)))
        return events + self._event("response.failed", response=failed)

    def _event(self, kind: str, **fields: object) -> bytes:
        data = {"type": kind, "sequence_number": next(self._numbers), **fields}
        return event(data, kind.encode())
