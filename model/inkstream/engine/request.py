"""One sequence of a call: from its options to draws, and from drawn ids to its answer."""

import hashlib
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from threading import Event
from typing import Generic, NamedTuple, TypeVar

from inkstream.engine.sequence import Sequence
from inkstream.errors import LogitsError, RequestError
from inkstream.lengths import Lengths
from inkstream.results import Alternative, Completion, FinishReason, Token, Usage
from inkstream.sampling.draw import NO_TOKEN, Draw, Drawn
from inkstream.sampling.rules import Sampler, SamplingRules
from inkstream.text.stream import TextStream
from inkstream.text.tokenizer import Tokenizer

Result = TypeVar("Result")

OnToken = Callable[[Token], object]
"""Called on the engine's thread, so it must not wait.

Returning False ends the generation as a stop string would, with the text shown so far.
"""


class Submission(NamedTuple):
    """One sequence to generate."""

    prompt: list[int]
    on_token: OnToken | None = None
    on_prompt_token: OnToken | None = None
    """Gets each prompt token after the first, with its log-probability."""
    choice: int = 0
    """Submissions that differ only in this are independent samples of one seed."""


@dataclass(frozen=True, eq=False)
class Call:
    """What the sequences that were submitted together share."""

    rules: SamplingRules
    tokenizer: Tokenizer
    lengths: Lengths
    client: Hashable = None
    cache_scope: str | None = None


@dataclass(slots=True)
class Stopped(Completion):
    """A completion that a stop string has ended."""

    stop_string: str


class BaseRequest(ABC, Generic[Result]):
    """What the step loop runs.

    `future` stays pending until the end, so that its holder can cancel it at any time.
    """

    def __init__(self, sequence: Sequence) -> None:
        self.future: Future[Result] = Future()
        ended = Event()
        self.future.add_done_callback(lambda _: ended.set())
        self.has_ended = ended.is_set
        """Like `future.done`, but it takes no lock: it is asked twice for every token."""
        self.sequence = sequence
        self.prompt_tokens = len(sequence.tokens)
        self.needs_last_token = False
        """Whether a draw can only be made once the token before it is known."""

    @abstractmethod
    def draw(self, place: int) -> Draw:
        """What the back end should make of the row before the sequence's token `place`."""

    @abstractmethod
    def accept(self, place: int, drawn: Drawn) -> None:
        """Take the result of `draw(place)`."""

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)

    def close(self) -> None:
        """Free whatever is large. An error's traceback may keep the request itself for longer."""

    def _succeed(self, result: Result) -> None:
        with suppress(InvalidStateError):  # cancelled meanwhile
            self.future.set_result(result)


def scope_digest(cache_scope: str) -> bytes:
    return hashlib.blake2b(cache_scope.encode()).digest()


class Request(BaseRequest[Completion]):
    """A sequence to generate."""

    def __init__(self, submission: Submission, call: Call) -> None:
        prompt, self._on_token, self._on_prompt_token, self._choice = submission
        self._options = options = call.rules.options
        if not prompt:
            raise RequestError("prompt is empty, and this model has no token to start on", "prompt")
        scored = self._on_prompt_token is not None
        limit = len(prompt) + call.lengths.new_tokens(len(prompt), options, scored)
        call.tokenizer.check(prompt, "prompt")

        sequence = Sequence(list(prompt), limit, 1 if scored else len(prompt), options.use_cache)
        sequence.client, sequence.call = call.client, call
        # A sequence that starts its window anew writes over its pages, so it can't share them.
        if call.cache_scope is not None and options.use_cache and limit <= call.lengths.context:
            sequence.cache_scope = scope_digest(call.cache_scope)

        super().__init__(sequence)
        self.rules = call.rules
        self.needs_last_token = call.rules.needs_last_token
        self.tokenizer = call.tokenizer
        self._seed = secrets.randbits(53) if options.seed is None else options.seed
        self._sampler: Sampler | None = None  # made when it is needed, as it may be large
        self._text = TextStream(options.stop or ())
        self._tokens: list[Token] = []

    @property
    def sampler(self) -> Sampler:
        if self._sampler is None:
            self._sampler = Sampler(self.rules, self.sequence.tokens, self._seed, self._choice)
        return self._sampler

    def draw(self, place: int) -> Draw:
        """How to choose, or for a prompt token how to score, the sequence's token `place`."""
        if place < self.prompt_tokens:
            alternatives, forced = self._options.logprobs or 0, self.sequence.tokens[place]
            return Draw(self.tokenizer.size, logprobs=alternatives, forced=forced)
        return (self._sampler or self.sampler).draw(place - self.prompt_tokens)

    def accept(self, place: int, drawn: Drawn) -> None:
        if drawn.token == NO_TOKEN:
            raise LogitsError
        if place >= self.prompt_tokens:
            self._accept_sampled(place, drawn)
            return
        assert self._on_prompt_token
        self._on_prompt_token(self._token(drawn, self.tokenizer.piece(drawn.token)))
        if place + 1 == self.sequence.limit:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        text = "".join([token.text for token in self._tokens])
        usage = Usage(self.prompt_tokens, len(self._tokens), self.sequence.cached_tokens or 0)
        fields, stop = (text, self._tokens, reason, self._seed, usage), self._text.stop_string
        self._succeed(Stopped(*fields, stop) if stop else Completion(*fields))

    def close(self) -> None:
        self._sampler = None

    def _accept_sampled(self, place: int, drawn: Drawn) -> None:
        rules, tokenizer, token_id = self.rules, self.tokenizer, drawn.token
        self.sequence.settle(token_id)
        complete = False
        if self.needs_last_token:
            self.sampler.accept(token_id)
            complete = self.sampler.complete
        at_end, at_limit = token_id in rules.endings, place + 1 == self.sequence.limit
        data, hidden = tokenizer.token_bytes(token_id), ""
        if at_end or (token_id in tokenizer.special_tokens and self._options.skip_special_tokens):
            data, hidden = b"", tokenizer.piece(token_id)
        may_stop = len(self._tokens) >= rules.min_new_tokens
        text = self._text.push(data, at_end or at_limit or complete, hidden, may_stop)
        token = self._token(drawn, text)
        self._tokens.append(token)
        declined = self._on_token is not None and self._on_token(token) is False
        if self._text.stopped or declined:
            self.finish("stop")
        elif at_end:
            self.finish("eos" if token_id in rules.end_tokens else "stop")
        elif complete:
            self.finish("stop")
        elif at_limit:
            self.finish("length")

    def _token(self, drawn: Drawn, text: str) -> Token:
        if drawn.alternatives is None:
            return Token(drawn.token, text)
        piece = self.tokenizer.piece
        top = [Alternative(token, piece(token), logprob) for token, logprob in drawn.alternatives]
        return Token(drawn.token, text, drawn.logprob, top)
