"""One sequence's drafts as they grow, with the chance that each will be kept."""

from typing import NamedTuple

from inkstream.backends.interface import Span
from inkstream.engine.request import Request
from inkstream.engine.speculation.lookup import Ngrams, forced_token
from inkstream.engine.speculation.odds import COPY, FORCED, HINT, Kind, Odds, ngram_kind
from inkstream.sampling.draw import NO_TOKEN, Draw

HOPELESS = 0.05
"""No draft with a lower chance is worth its row."""


class Guess(NamedTuple):
    token: int
    kind: Kind


class Branch:
    """It lasts as long as its request, and `begin` starts each round of drafts."""

    def __init__(self, request: Request, odds: Odds) -> None:
        self.sequence = request.sequence
        self.odds = odds
        self.hints: dict[int, int] = {}
        """By place, draws that followed a wrong draft. They had the right noise, and may recur."""
        self.chances: list[float] = []
        """For each draft, that it and all before it are right."""
        self.room = 0
        """How many more drafts may follow."""
        self.draw = Draw(vocabulary=1)
        """How the next would be drawn."""
        self._free_guess: Guess | None = None  # the likeliest guess at the next that costs no step
        self._request = request
        self._guesses: dict[int, list[Guess]] = {}  # by place, whether they became drafts or not

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def begin(self, room: int) -> None:
        self.chances, self.room, self._guesses = [], room, {}
        if room > 0:
            self._copied = self.sequence.computed  # the copy's keys and values end here
            self._ngrams = Ngrams(self.sequence.tokens)
            self._look_ahead()

    def span(self) -> Span:
        """What the copy must compute, to guess at the next draft."""
        sequence, start = self.sequence, self._copied
        self._copied = sequence.length
        return sequence.span(start, sequence.length)

    def add_free_guesses(self, least_odds: float = 0) -> None:
        while self.room > 0 and (guess := self._free_guess):
            odds = self.odds.of[guess.kind]
            if odds < least_odds or self.chance * odds < HOPELESS:
                return
            self._add(guess)

    def add_copy_guess(self, guess: Guess) -> None:
        self._guesses[self.sequence.length] += [guess, Guess(guess.token, COPY)]
        self._add(guess)

    def keep(self, count: int) -> None:
        del self.sequence.drafts[count:], self.chances[count:]

    def learn(self, place: int, token: int) -> None:
        """Score the guesses at a token that has been drawn."""
        self.hints.pop(place, None)
        for guess in self._guesses.pop(place, ()):
            self.odds.learn(guess.kind, guess.token == token)

    def _add(self, guess: Guess) -> None:
        token = guess.token
        if token == NO_TOKEN or token in self._request.rules.endings:
            self.room = 0  # nothing would be drawn after it
            return
        self.chances.append(self.chance * self.odds.of[guess.kind])
        self.sequence.drafts.append(token)
        self.room -= 1
        if self.room:
            self._ngrams.append(token)
            self._look_ahead(token)

    def _look_ahead(self, draft: int | None = None) -> None:
        place = self.sequence.length
        try:
            if draft is None:
                self._sampler = self._request.sampler.fork()
            else:
                self._sampler.accept(draft)
            if self._sampler.complete:
                self.room = 0
                return
            self.draw = self._sampler.draw(place - self._request.prompt_tokens)
        except Exception:  # if the drafts are right, the real draw will say so
            self.room = 0
            return
        guesses = self._guesses[place] = self._free_guesses(place)
        self._free_guess = max(guesses, key=lambda each: self.odds.of[each.kind], default=None)

    def _free_guesses(self, place: int) -> list[Guess]:
        guesses, mask = [], self.draw.mask
        if match := self._ngrams.follower():
            guesses.append(Guess(match[0], ngram_kind(match[1])))
        if place in self.hints:
            guesses.append(Guess(self.hints[place], HINT))
        if mask is not None:
            if (forced := forced_token(mask, self._request.tokenizer.token_bytes)) is not None:
                guesses.append(Guess(forced, FORCED))
            guesses = [each for each in guesses if mask[each.token // 32] >> each.token % 32 & 1]
        return [each for each in guesses if each.token < self.draw.vocabulary]
