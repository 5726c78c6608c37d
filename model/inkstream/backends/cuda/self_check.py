"""Runs a step through each captured graph before any request does, and judges what comes out.

The kernels are compiled on the user's machine, for a card and a driver that nobody may have tried.
Their logits are held to the reference back end's, and their draws to the reference sampler's.
"""

import logging
import random
from collections.abc import Mapping
from dataclasses import replace
from itertools import cycle, islice, pairwise

import numpy as np
import torch
from torch import Tensor

from inkstream.backends.cuda.backend import CudaBackend
from inkstream.backends.cuda.messages import SEGMENT, Bucket
from inkstream.backends.decoder import Linear, Norm
from inkstream.backends.interface import Backend, Capacity, Span, Step, pages_for, pending_token
from inkstream.backends.reference import ReferenceBackend
from inkstream.sampling.draw import ADJUSTMENT, Draw, Drawn
from inkstream.sampling.reference import draw_token
from inkstream.spec import ModelSpec

logger = logging.getLogger(__name__)

MOST_ERROR = 0.1
"""Of a row of logits, over their spread. Rounding to float16 costs about a hundredth of this."""
MOST_LOGPROB_ERROR = 1e-3
WIDENED_AT_ONCE = 2**24
"""Weights that the reference holds in float32."""


class DisagreementError(Exception):
    """The kernels' results are not the reference's."""


def check_graphs(backend: CudaBackend, spec: ModelSpec, weights: Mapping[str, Tensor]) -> None:
    """Nothing else may have the back end's pages yet."""
    trials = {bucket: _bounds(backend, bucket, spec) for bucket in backend.buckets}
    stops = sorted({stop for bounds in trials.values() for _, stop in bounds})
    text = random.Random(0).choices(range(spec.vocab_size), k=stops[-1])
    expected = dict(zip(stops, _expected(backend, spec, weights, text, stops), strict=True))
    assorted, seen = cycle(_assorted_draws(spec.vocab_size)), dict[int, Tensor]()
    same_bits = True
    for bucket, bounds in trials.items():
        draws = list(islice(assorted, len(bounds)))
        results = _run(backend, text, bounds, draws)
        rows = _outputs(backend, results)
        for (_, stop), draw, drawn, row in zip(bounds, draws, results, rows, strict=True):
            _judge_row(row, expected[stop], f"in a step of up to {bucket.rows} rows")
            if not spec.pooling:
                _judge_draw(drawn, draw_token(row, draw))
            same_bits &= torch.equal(seen.setdefault(stop, row).nan_to_num(), row.nan_to_num())
    if not same_bits:
        logger.warning("On this GPU, a seeded answer may change with the load")


def _bounds(backend: CudaBackend, bucket: Bucket, spec: ModelSpec) -> list[tuple[int, int]]:
    """The starts and stops of spans that need `bucket`, or as many of them as there is room for.

    The first is the same in all buckets of a kind, so that their bits can be compared.
    """
    capacity = backend.capacity
    least_stop = SEGMENT + 1 if bucket.long else 2
    rows = bucket.rows // 2 + 1
    count = -(-rows // (spec.context if bucket.long else min(spec.context, SEGMENT)))
    length = -(-rows // count)
    stop = max(length, least_stop)
    first, prompts = (least_stop - 1, least_stop), [(stop - length, stop)] * count
    if spec.pooling:  # whole texts
        first, prompts = (0, 1), [(0, stop)] * count
    for bounds in ([first, *prompts], prompts, [first]):
        pages = sum(pages_for(stop) + capacity.state_pages for _, stop in bounds)
        within_context = all(stop <= spec.context for _, stop in bounds)
        if len(bounds) <= capacity.max_batch and pages <= backend.pages and within_context:
            return bounds
    return [(0, 1)]


def _run(
    backend: Backend, text: list[int], bounds: list[tuple[int, int]], draws: list[Draw]
) -> list[Drawn]:
    """Bring a sequence of `text` up to each start, and then run all their spans in one step."""
    capacity, free = backend.capacity, iter(range(backend.pages))
    spans: list[Span] = []
    for start, stop in reversed(bounds):
        pages = list(islice(free, pages_for(stop)))
        state = list(islice(free, capacity.state_pages))
        spans.insert(0, Span(text[start:stop], start, pages, state))
        for first in range(0, start, capacity.max_rows):
            past = text[first : min(start, first + capacity.max_rows)]
            known = Draw(backend.vocab_size, forced=text[start])
            backend.launch(Step([Span(past, first, pages, state)], [len(past) - 1], [known]))
    if spans[0].start:  # as in decoding, its token is on the device from the step before
        spans[0].tokens[0] = pending_token(0)
    rows = np.cumsum([len(span.tokens) for span in spans]) - 1
    return backend.launch(Step(spans, rows.tolist(), draws))()


def _outputs(backend: Backend, results: list[Drawn]) -> Tensor:
    """The latest step's logits, or an embedding model's vectors."""
    vectors = [torch.from_numpy(each.vector) for each in results if each.vector is not None]
    return torch.stack(vectors) if vectors else backend.logits().cpu()


def _assorted_draws(vocabulary: int) -> list[Draw]:
    every_other = np.full(-(-vocabulary // 32), 0x55555555, np.uint32)
    favoured = np.array([(vocabulary - 1, 1.5, 1000)], ADJUSTMENT)
    return [
        Draw(vocabulary, logprobs=2),
        Draw(vocabulary, 1.0, key=1),
        Draw(vocabulary, 0.8, top_k=min(40, vocabulary - 1), key=2),
        Draw(vocabulary, 1.2, top_p=0.7, min_p=0.01, key=3, mask=every_other),
        Draw(vocabulary, 0.5, key=4, adjustments=favoured),
    ]


def _judge_row(actual: Tensor, expected: Tensor, where: str) -> None:
    if not expected.isfinite().all():
        return  # the weights are damaged, which each request will be told
    if not actual.isfinite().all():
        raise DisagreementError(f"{where}, its results are not finite")
    error, spread = float((actual - expected).std(correction=0)), float(expected.std(correction=0))
    if error > MOST_ERROR * spread:
        raise DisagreementError(f"{where}, its results are {error:.2g} away from float32's")


def _judge_draw(actual: Drawn, expected: Drawn) -> None:
    error = abs((actual.logprob or 0) - (expected.logprob or 0))
    if actual.token != expected.token or error > MOST_LOGPROB_ERROR:
        raise DisagreementError(f"the sampler gave {actual} in place of {expected}")


def _expected(
    backend: CudaBackend,
    spec: ModelSpec,
    weights: Mapping[str, Tensor],
    text: list[int],
    stops: list[int],
) -> Tensor:
    """The reference's `_outputs` after each of these lengths of `text`."""
    capacity = Capacity(1, len(text), torch.get_num_threads(), spare_bytes=2**62)
    spec = replace(spec, context=len(text))
    reference = _BorrowingReference(spec, weights, capacity, backend.matrices)
    pages = list(range(pages_for(len(text))))
    state = range(len(pages), len(pages) + reference.capacity.state_pages)
    outputs = []
    for start, stop in pairwise([0, *stops]):
        first = 0 if spec.pooling else start
        step = Step([Span(text[first:stop], first, pages, state)], [stop - first - 1], [Draw(1)])
        outputs.append(_outputs(reference, reference.launch(step)()))
    return torch.cat(outputs)


class _BorrowingReference(ReferenceBackend):
    """Computes in float32 from the kernels' own matrices, since a second copy might not fit."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Tensor],
        capacity: Capacity,
        matrices: list[Tensor],
    ) -> None:
        self._matrices = iter(matrices)  # every decoder packs them in the same order
        super().__init__(spec, weights, capacity, str(matrices[0].device))

    def pack(self, name: str, weight: Tensor, norm: Norm | None) -> Tensor:
        return next(self._matrices)

    def _product(self, x: Tensor, layer: Linear[Tensor]) -> Tensor:
        parts = layer.matrix.split(WIDENED_AT_ONCE // x.shape[1])
        y = torch.cat([x @ part.float().T for part in parts], dim=1)
        return y if layer.bias is None else y + layer.bias
