"""What the answers of completions and chat share: choices in an envelope, whole or in chunks."""

import time
from collections.abc import Iterable, Sequence
from uuid import uuid4

from msgspec import Raw

from inkstream.chat.replies import ChatUsage, Reply, ScoredToken
from inkstream.results import Alternative, Completion, Usage
from inkstream.text.tokenizer import Tokenizer
from inkstream_server.api.bodies import Fields
from inkstream_server.api.openai.requests import GenerationBody
from inkstream_server.http.wire import JsonResponse, encode, event

End = Completion | Reply

FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "tool_calls": "tool_calls"}
DONE = b"data: [DONE]\n\n"


class Envelope:
    """Words one request's answer, given the fields of its choices."""

    def __init__(
        self, id_prefix: str, kind: str, model: str, body: GenerationBody, sequences: int
    ) -> None:
        self._fields: Fields = {
            "id": f"{id_prefix}-{uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._counts_usage = body.stream and body.stream_options.include_usage
        if self._counts_usage:
            self._fields["usage"] = None
        self._choices_per_prompt = body.n
        self._sequences = sequences
        self._usages: dict[int, Usage] = {}

    def whole(self, choices: Iterable[Fields], ends: Sequence[End]) -> JsonResponse:
        """Each choice is encoded before the next is made, to bound the pause and the memory."""
        encoded = [
            Raw(encode(choice | _ending(index, ends[index])))
            for index, choice in enumerate(choices)
        ]
        usage = self._total([end.usage for end in ends])
        return JsonResponse(self._fields | {"choices": encoded, "usage": usage})

    def chunk(self, index: int, choice: Fields) -> bytes:
        self._fields["choices"] = [{"index": index, "finish_reason": None, **choice}]
        return event(self._fields)

    def last_chunk(self, index: int, choice: Fields, end: End) -> bytes:
        """After the last choice's come the usage, if it was asked for, and `[DONE]`."""
        events = self.chunk(index, choice | _ending(index, end))
        self._usages[index] = end.usage
        if len(self._usages) < self._sequences:
            return events
        if self._counts_usage:
            usage = self._total([self._usages[index] for index in sorted(self._usages)])
            events += event(self._fields | {"choices": [], "usage": usage})
        return events + DONE

    def _total(self, usages: list[Usage]) -> Fields:
        """A prompt counts once, however many choices it has."""
        prompts = usages[:: self._choices_per_prompt]
        read = sum(usage.prompt_tokens for usage in prompts)
        cached = sum(usage.cached_tokens for usage in prompts)
        generated = sum(usage.completion_tokens for usage in usages)
        reasoning = sum(usage.reasoning_tokens for usage in usages if isinstance(usage, ChatUsage))
        return {
            "prompt_tokens": read,
            "completion_tokens": generated,
            "total_tokens": read + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


def scored_entries(tokens: Iterable[ScoredToken], tokenizer: Tokenizer) -> list[Fields]:
    """The logprobs of a text, as both chat and Responses give them."""

    def entry(token: ScoredToken | Alternative, data: bytes) -> Fields:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(data)}

    def top(token: ScoredToken) -> list[Fields]:
        return [entry(other, tokenizer.token_bytes(other.id)) for other in token.top_logprobs]

    return [entry(token, token.data) | {"top_logprobs": top(token)} for token in tokens]


def _ending(index: int, end: End) -> Fields:
    reason = end.finish_reason
    return {
        "index": index,
        "finish_reason": FINISH_REASONS[reason],
        "native_finish_reason": reason,
        "seed": end.seed,
    }
