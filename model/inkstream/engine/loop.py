"""The step loop: schedule, run, deliver. One thread owns it, and it never waits for a client.

On an asynchronous back end, step N is delivered while the device runs the pass of step N + 1,
whose draws are made only then. So even a draw that needs the token before it holds nothing up.
An error in one request's own code fails that request alone.
"""

import time
from collections.abc import Callable
from traceback import clear_frames
from typing import Any, NamedTuple, cast

from inkstream.backends.clock import own_seconds
from inkstream.backends.interface import Backend, Step
from inkstream.engine.meter import Meter, Stopwatch
from inkstream.engine.pages import PagePool
from inkstream.engine.request import BaseRequest, Request
from inkstream.engine.scheduler import Scheduler, Target
from inkstream.engine.sequence import Sequence
from inkstream.engine.speculation.drafter import Drafter
from inkstream.sampling.draw import Draw, Drawn

_UNWANTED = Draw(vocabulary=1)
"""Keeps the other draws of a step in their places."""


class _Launched(NamedTuple):
    targets: list[Target]
    draws: list[Draw]
    results: Callable[[], list[Drawn]]


class StepLoop:
    def __init__(self, backend: Backend) -> None:
        self.scheduler = Scheduler(PagePool(backend.pages), backend.capacity, backend.context)
        speculation = backend.speculation
        self._drafter = Drafter(backend, speculation, self.scheduler) if speculation else None
        self.steps = 0
        self.meter = Meter()
        self._backend = backend
        self._requests: dict[Sequence, BaseRequest[Any]] = {}
        self._stopwatches: dict[Sequence, Stopwatch] = {}
        self._in_flight: _Launched | None = None

    @property
    def idle(self) -> bool:
        return not self._requests and self._in_flight is None

    def add(self, request: BaseRequest[Any], submitted_at: float) -> None:
        sequence = request.sequence
        if isinstance(request, Request):
            if sequence.finished:
                request.finish("length")
                return
            self._stopwatches[sequence] = Stopwatch(self.meter, len(sequence.tokens), submitted_at)
        self._requests[sequence] = request
        self.scheduler.add(sequence)

    def remove(self, request: BaseRequest[Any]) -> None:
        if self._requests.pop(request.sequence, None):
            self._stopwatches.pop(request.sequence, None)
            self.scheduler.remove(request.sequence)
            if self._drafter:
                self._drafter.forget(request.sequence)
            request.close()

    def step(self) -> None:
        launched = self._launch()
        self._deliver()  # unless the launch has done it
        self._in_flight = launched
        if not self._backend.asynchronous:
            self._deliver()

    def _launch(self) -> _Launched | None:
        if self._drafter:  # only a model that generates has one
            self._drafter.draft(cast("dict[Sequence, Request]", self._requests))
        plan = self.scheduler.schedule()
        if not plan.spans:
            return None
        draws: list[Draw] = []

        def make_draws() -> None:
            self._deliver()
            draws.extend([self._draw(target) for target in plan.targets])

        step = Step(plan.spans, [target.row for target in plan.targets], draws, plan.copies)
        if self._backend.asynchronous:
            step = step._replace(make_draws=make_draws)
        else:
            make_draws()
        self.steps += 1
        self.meter.batch.add(len(plan.spans))
        began = own_seconds()
        results = self._backend.launch(step)
        if self._drafter:
            self._drafter.time_step(step, own_seconds() - began)
        return _Launched(plan.targets, draws, results)

    def _draw(self, target: Target) -> Draw:
        sequence, request = target.sequence, self._requests.get(target.sequence)
        if request is None:
            return _UNWANTED  # it has ended since the step was planned
        if sequence.drafts and target.place > len(sequence.tokens):
            self.meter.drafted_tokens += 1
            if request.needs_last_token:
                return _UNWANTED  # it is drawn on delivery, if the drafts before it were right
        try:
            return request.draw(target.place)
        except Exception as error:
            request.fail(_without_locals(error))
            return _UNWANTED

    def _deliver(self) -> None:
        """Wait for any step that is in flight, and give each request its results."""
        launched, self._in_flight = self._in_flight, None
        if launched is None:
            return
        results, now, drafter = launched.results(), time.monotonic(), self._drafter
        for index, target in enumerate(launched.targets):
            sequence, place, drawn = target.sequence, target.place, results[index]
            request = self._requests.get(sequence)
            if request is None:
                continue  # it has ended
            if drafter and place >= sequence.length:  # this draw followed a wrong draft
                if launched.draws[index] is not _UNWANTED:
                    drafter.hint(sequence, place, drawn.token)
                continue
            try:
                if not request.has_ended():
                    if drafter:
                        if launched.draws[index] is _UNWANTED:
                            drawn = drafter.speculation.redraw(index, request.draw(place))
                        drafter.learn(sequence, place, drawn.token)
                        self.meter.accepted_drafts += sequence.drafts[:1] == [drawn.token]
                    if stopwatch := self._stopwatches.get(sequence):
                        stopwatch.lap(place, now)
                    request.accept(place, drawn)
            except Exception as error:
                request.fail(_without_locals(error))
            if request.has_ended():
                self.remove(request)


def _without_locals(error: Exception) -> Exception:
    """A future keeps its error, whose frames would keep whatever they were working on."""
    clear_frames(error.__traceback__)
    return error
