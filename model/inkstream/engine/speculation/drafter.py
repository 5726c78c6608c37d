"""Decides how many drafts each sequence gets, and from where.

Time has a price: the tokens a second that the batch can expect. A draft is made only if its chance
of being kept is worth more than the time that it takes to make and to verify. So depth falls as
the batch or the context grows, or when guesses go wrong, down to no drafts at all.
"""

from itertools import accumulate

from inkstream.backends.clock import own_seconds
from inkstream.backends.interface import MOST_DRAFTS, Backend, Speculation, Step
from inkstream.engine.request import Request
from inkstream.engine.scheduler import Scheduler
from inkstream.engine.sequence import Sequence
from inkstream.engine.speculation.branch import Branch, Guess
from inkstream.engine.speculation.odds import COPY, Odds, margin_kind
from inkstream.engine.speculation.pace import Pace, Weights
from inkstream.sampling.draw import NO_TOKEN

MOST_ROWS = 16
"""Beyond this many, a step is bound by arithmetic, and a draft costs as much as a token."""
DOUBTFUL = 0.2
"""The copy goes on without a sequence whose drafts have a lower chance."""
PLAIN_ROUNDS = (10, 20, 40, 100)
"""These, and every multiple of the last, have no drafts, to show what a step takes without."""
TRIAL_ROUNDS = 24
"""A copy that has been given up is tried once in so many rounds, in case that was a mistake."""
SURCHARGE = 1.15
"""On the time of drafts, for the Python around them, and so that a doubtful gain is passed up."""
RESTS = 2
"""Looking takes time too. If no draft pays, so many rounds pass for each further sequence."""
LATER_DRAFTS = 2
"""About how many tokens hang on a draft, itself included."""


class Drafter:
    def __init__(self, backend: Backend, speculation: Speculation, scheduler: Scheduler) -> None:
        self.speculation = speculation
        self._scheduler = scheduler
        self._most_rows = min(MOST_ROWS, backend.capacity.max_rows)
        self._pace = Pace(backend.capacity.cost, speculation.exact, speculation.copy)
        self._odds = Odds()
        self._rounds = self._resting_until = self._idle_rounds = 0
        self._branches: dict[Sequence, Branch] = {}
        self._verifying: list[float] = []  # the seconds of the coming step, by its count of drafts

    def draft(self, requests: dict[Sequence, Request]) -> None:
        """Give the running sequences their drafts, if the coming step has room for any."""
        running, speculation = self._scheduler.running, self.speculation
        if not 0 < len(running) <= self._most_rows // 2 or not self._scheduler.has_slack:
            return
        self._rounds += 1
        plain = self._rounds in PLAIN_ROUNDS or self._rounds % PLAIN_ROUNDS[-1] == 0
        if plain or self._rounds <= self._resting_until:
            return
        most = min(MOST_DRAFTS, self._most_rows // len(running) - 1)
        batch = [self._begin(requests[sequence], most) for sequence in running]
        self._pace.set_batch([sequence.position for sequence in running])
        seconds = [
            self._pace.seconds(Weights.EXACT, len(batch), len(batch) + drafts)
            for drafts in range(most * len(batch) + 1)
        ]
        self._verifying = [seconds[0] + SURCHARGE * (each - seconds[0]) for each in seconds]
        price = self._draft_with_copy(batch) if speculation.copy else None
        for branch in batch:
            branch.add_free_guesses()
        self._prune(batch, price or len(batch) / self._verifying[0])
        if not any(branch.chances for branch in batch):
            self._resting_until = self._rounds + RESTS * (len(batch) - 1)

    def time_step(self, step: Step, seconds: float) -> None:
        self._pace.learn(Weights.EXACT, step, seconds)

    def learn(self, sequence: Sequence, place: int, token: int) -> None:
        """Note a token that has been drawn."""
        if branch := self._branches.get(sequence):
            branch.learn(place, token)

    def hint(self, sequence: Sequence, place: int, token: int) -> None:
        """Note a draw that followed a wrong draft."""
        if token != NO_TOKEN:
            self._branches[sequence].hints[place] = token

    def forget(self, sequence: Sequence) -> None:
        self._branches.pop(sequence, None)

    def _begin(self, request: Request, most: int) -> Branch:
        sequence = request.sequence
        if sequence not in self._branches:
            self._branches[sequence] = Branch(request, Odds(self._odds))
        sequence.drafts = []
        self._branches[sequence].begin(self._scheduler.reserve(sequence, most))
        return self._branches[sequence]

    def _draft_with_copy(self, batch: list[Branch]) -> float:
        """Run the copy for as long as that pays, and return the price of time."""
        pace = self._pace
        growing = [branch for branch in batch if branch.room > 0]
        seconds = SURCHARGE * pace.seconds(Weights.COPY, len(growing), len(growing))
        price = max(
            (len(batch) + tokens) / (self._verifying[0] + more)
            for tokens, more in [(0, 0), *self._prospects(growing, 0, seconds)]
        )
        self._idle_rounds += 1
        while growing:
            for branch in growing:
                branch.add_free_guesses(branch.odds.of[COPY] - price * seconds / LATER_DRAFTS)
            growing = [each for each in growing if each.room > 0 and each.chance > DOUBTFUL]
            seconds = SURCHARGE * pace.seconds(Weights.COPY, len(growing), len(growing))
            prospects = self._prospects(growing, sum(len(each.chances) for each in batch), seconds)
            # The depth that set the price only breaks even, and rounding must not rule it out.
            pays = any(tokens > 0.999 * price * more for tokens, more in prospects)
            if not (pays or (growing and self._idle_rounds > TRIAL_ROUNDS)):
                break
            self._run_copy(growing)
            self._idle_rounds = 0
        return price

    def _prospects(
        self, growing: list[Branch], drafts: int, seconds: float
    ) -> list[tuple[float, float]]:
        """The tokens to expect from one more step of the copy, two, and so on, and their time."""
        gains = [0.0] * min((branch.room for branch in growing), default=0)
        for branch in growing:
            chance, odds = branch.chance, branch.odds.of[COPY]
            for index in range(len(gains)):
                chance *= odds
                gains[index] += chance
        verifying = self._verifying[drafts :: len(growing) or 1]
        return [
            (tokens, steps * seconds + verifying[steps] - verifying[0])
            for steps, tokens in enumerate(accumulate(gains), 1)
        ]

    def _run_copy(self, growing: list[Branch]) -> None:
        began = own_seconds()
        spans = [branch.span() for branch in growing]
        last_rows = [*accumulate((len(span.tokens) for span in spans), initial=-1)][1:]
        step = Step(spans, last_rows, [branch.draw for branch in growing])
        for branch, (token, margin) in zip(growing, self.speculation.draft(step), strict=True):
            branch.add_copy_guess(Guess(token, margin_kind(margin)))
        self._pace.learn(Weights.COPY, step, own_seconds() - began)

    def _prune(self, batch: list[Branch], price: float) -> None:
        """Keep the likeliest drafts, as many as are worth verifying."""
        chances = sorted((chance for each in batch for chance in each.chances), reverse=True)
        tokens = accumulate(chances, initial=0.0)
        profits = [gain - price * self._verifying[count] for count, gain in enumerate(tokens)]
        count = profits.index(max(profits))
        for branch in batch:
            branch.keep(sum(each >= chances[count - 1] for each in branch.chances) if count else 0)
