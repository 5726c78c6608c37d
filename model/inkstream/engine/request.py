"""One request inside the engine: from its options to draws, and from drawn ids to its answer."""

import hashlib
import secrets
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from inkstream.engine.sequence import Sequence
from inkstream.errors import LogitsError
from inkstream.options import GenerateOptions
from inkstream.results import Alternative, Completion, FinishReason, Token, Usage
from inkstream.sampling.constraint import Constraint
from inkstream.sampling.draw import NO_TOKEN, Draw, Drawn
from inkstream.sampling.grammar import constraint_for
from inkstream.sampling.rules import SamplingRules
from inkstream.text.stream import TextStream
from inkstream.text.tokenizer import Tokenizer

OnToken = Callable[[Token], object]
"""Called on the engine's thread, so it must not wait.

Returning False ends the generation as a stop string would, with the text shown so far.
"""


class Request:
    """`future` stays pending until the end, so that its holder can cancel it at any time."""

    def __init__(
        self,
        prompt: list[int],
        options: GenerateOptions,
        tokenizer: Tokenizer,
        context: int,
        *,
        on_token: OnToken | None = None,
        on_prompt_token: OnToken | None = None,
        choice: int = 0,
        cache_scope: str | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self.future: Future[Completion] = Future()
        self._options = options
        self._tokenizer = tokenizer
        self._on_token = on_token
        self._on_prompt_token = on_prompt_token
        self._prompt_tokens = len(prompt)
        self._seed = secrets.randbits(53) if options.seed is None else options.seed
        constraint = constraint or constraint_for(options, tokenizer)
        self._grammar = constraint.start() if constraint else None
        self.rules = SamplingRules(
            options, prompt, tokenizer.size, self._seed, choice, self._grammar
        )
        self._text = TextStream(options.stop or ())
        self._tokens: list[Token] = []

        limit = len(prompt) + options.max_new_tokens
        target = 1 if on_prompt_token else len(prompt)
        self.sequence = Sequence(list(prompt), limit, target, options.use_cache)
        self.sequence.guessable = options.use_cache and not self.rules.needs_last_token
        # A sequence that starts its window anew writes over its pages, so it can't share them.
        if cache_scope is not None and options.use_cache and limit <= context:
            self.sequence.cache_scope = hashlib.blake2b(cache_scope.encode()).digest()

    def draw(self, place: int) -> Draw:
        """How to choose, or for a prompt token how to score, the sequence's token `place`."""
        if place >= self._prompt_tokens:
            return self.rules.draw(place - self._prompt_tokens)
        alternatives = self._options.logprobs or 0
        return Draw(self._tokenizer.size, logprobs=alternatives, forced=self.sequence.tokens[place])

    def accept(self, place: int, drawn: Drawn) -> None:
        """Take the result of `draw(place)`."""
        if drawn.token == NO_TOKEN:
            raise LogitsError
        if place >= self._prompt_tokens:
            self._accept_sampled(place, drawn)
            return
        assert self._on_prompt_token
        self._on_prompt_token(self._token(drawn, self._tokenizer.piece(drawn.token)))
        if place + 1 == self.sequence.limit:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        text = "".join(token.text for token in self._tokens)
        usage = Usage(self._prompt_tokens, len(self._tokens), self.sequence.cached_tokens or 0)
        with suppress(InvalidStateError):  # cancelled meanwhile
            self.future.set_result(Completion(text, self._tokens, reason, self._seed, usage))

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)

    def _accept_sampled(self, place: int, drawn: Drawn) -> None:
        tokenizer = self._tokenizer
        self.sequence.settle(place, drawn.token)
        self.rules.accept(drawn.token)
        at_end = drawn.token in tokenizer.end_tokens and not self._options.ignore_eos
        at_limit = place + 1 == self.sequence.limit
        complete = self._grammar is not None and self._grammar.complete
        silent = at_end or drawn.token in tokenizer.special_tokens
        data = b"" if silent else tokenizer.token_bytes(drawn.token)
        token = self._token(drawn, self._text.push(data, last=at_end or at_limit or complete))
        self._tokens.append(token)
        declined = self._on_token is not None and self._on_token(token) is False
        if self._text.stopped or declined:
            self.finish("stop")
        elif at_end:
            self.finish("eos")
        elif complete:
            self.finish("stop")
        elif at_limit:
            self.finish("length")

    def _token(self, drawn: Drawn, text: str) -> Token:
        if drawn.alternatives is None:
            return Token(drawn.token, text)
        piece = self._tokenizer.piece
        top = [Alternative(token, piece(token), logprob) for token, logprob in drawn.alternatives]
        return Token(drawn.token, text, drawn.logprob, top)
