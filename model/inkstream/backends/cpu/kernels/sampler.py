"""A `Draw` without sorting: each filter is a floor, and tokens below it leave the contest.

The contenders are kept in order of id, in `values` and `ids`, with -inf after the last value.
"""

import math
from typing import NamedTuple

from numba.cpython.unsafe.numbers import trailing_zeros

from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.simd.compiler import inlined, kernel
from inkstream.backends.cpu.simd.maths import exp, log, scalar_log
from inkstream.backends.cpu.simd.pointers import Pointer, floats, int32s
from inkstream.backends.cpu.simd.vectors import (
    LANES,
    Vector,
    from_bits,
    lane_bits,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    load_some,
    maximum,
    padded,
    splat,
    store,
    to_floats,
    where,
)
from inkstream.backends.packed_draws import RESULT_WORDS
from inkstream.sampling.draw import ADJUSTMENT, NO_TOKEN
from inkstream.sampling.noise import SCRAMBLE_FIRST, SCRAMBLE_SECOND, UNIFORM_BITS

LOWEST = -3.4e38
LARGEST_FLOAT_BITS = 0x7F7FFFFF
ADJUSTMENT_BYTES = ADJUSTMENT.itemsize


class Contest(NamedTuple):
    values: Pointer
    ids: Pointer
    weights: Pointer


def scratch_bytes(vocabulary: int) -> int:
    """What one thread needs for `draw_token`."""
    return 3 * 4 * int(padded(vocabulary) + LANES)


@kernel
def _peak(values: Pointer, count: int) -> float:
    peaks = splat(-math.inf)
    for start in range(0, count, LANES):
        peaks = maximum(load_some(values + start, count - start, -math.inf), peaks)
    return lane_max(peaks)


@kernel
def _all_finite(values: Pointer, count: int) -> bool:
    zeros = splat(0.0)
    for start in range(0, count, LANES):
        zeros += load_some(values + start, count - start, 0.0) * 0.0
    return lane_sum(zeros) == 0


@kernel
def _enter(contest: Contest, logits: Pointer, count: int) -> None:
    for start in range(0, count, LANES):
        store(contest.values + start, load_some(logits + start, count - start, -math.inf))
        store(contest.ids + start, lane_numbers() + start)


@kernel
def _keep_from(contest: Contest, count: int, floor: float) -> int:
    """Drop the contenders below `floor`, and return how many are left."""
    values, ids, kept = contest.values, contest.ids, 0
    floors = splat(max(floor, LOWEST))
    for start in range(0, count, LANES):
        survivors = lane_bits(load(values + start) >= floors)
        while survivors:
            index = start + trailing_zeros(survivors)
            values[kept], ids[kept] = values[index], ids[index]
            kept += 1
            survivors &= survivors - 1
    store(values + kept, splat(-math.inf))
    return kept


@inlined
def _nth_float(rank: int) -> Vector:
    """Consecutive ranks are neighbouring floats, and rank 0 is zero."""
    return from_bits(splat(rank if rank >= 0 else -rank | 1 << 31))


@kernel
def _highest_floor(contest: Contest, count: int, needed: float) -> float:
    """The highest value from which the weights add up to `needed`, by bisection."""
    low, high = -LARGEST_FLOAT_BITS, LARGEST_FLOAT_BITS
    while low < high:
        middle = (low + high + 1) >> 1
        floors, total = _nth_float(middle), splat(0.0)
        for start in range(0, count, LANES):
            reached = load(contest.values + start) >= floors
            total += where(reached, load(contest.weights + start), 0.0)
        low, high = (middle, high) if lane_sum(total) >= needed else (low, middle - 1)
    return lane_max(_nth_float(low))


@kernel
def _keep_top_k(contest: Contest, count: int, k: int) -> int:
    # Deal the values into k or more piles: the kth largest is no lower than every pile's best.
    piles, lowest_best = padded(k), math.inf
    if 4 * piles < count:
        for first in range(0, piles, LANES):
            bests = splat(-math.inf)
            for start in range(first, count, piles):
                bests = maximum(load(contest.values + start), bests)
            lowest_best = min(lowest_best, -lane_max(0.0 - bests))
        count = _keep_from(contest, count, lowest_best)
    for start in range(0, count, LANES):
        store(contest.weights + start, splat(1.0))
    return _keep_from(contest, count, _highest_floor(contest, count, float(k)))


@kernel
def _weigh(values: Pointer, count: int, peak: float, temperature: float, weights: Pointer) -> float:
    """Write each value's probability relative to the peak's, and return their sum."""
    total = splat(0.0)
    for start in range(0, count, LANES):
        weight = exp(
            (load_some(values + start, count - start, -math.inf) - peak) * (1 / temperature)
        )
        store(weights + start, weight)
        total += weight
    return lane_sum(total)


@kernel
def _keep_top_p(contest: Contest, count: int, peak: float, draw: Record) -> int:
    total = _weigh(contest.values, count, peak, draw.temperature, contest.weights)
    # All tokens lighter than this weigh less, together, than the share that may be dropped.
    negligible = min(1.0, (1 - draw.top_p) * total / count)
    count = _keep_from(contest, count, peak + draw.temperature * scalar_log(negligible))
    _weigh(contest.values, count, peak, draw.temperature, contest.weights)
    return _keep_from(contest, count, min(peak, _highest_floor(contest, count, draw.top_p * total)))


@inlined
def _scramble(bits: Vector) -> Vector:
    bits = (bits ^ (bits >> 16)) * SCRAMBLE_FIRST
    bits = (bits ^ (bits >> 15)) * SCRAMBLE_SECOND
    return bits ^ (bits >> 16)


@kernel
def _add_noise(contest: Contest, count: int, peak: float, draw: Record) -> None:
    for start in range(0, count, LANES):
        bits = _scramble(_scramble(load(contest.ids + start) ^ draw.key_low) + draw.key_high)
        uniform = (to_floats(bits >> (32 - UNIFORM_BITS)) + 0.5) * (0.5**UNIFORM_BITS)
        scores = (load(contest.values + start) - peak) * (1 / draw.temperature)
        store(contest.values + start, scores - log(0.0 - log(uniform)))


@kernel
def _winner(contest: Contest, count: int) -> int:
    """The index of the first of the largest values."""
    peak = _peak(contest.values, count)
    for start in range(0, count, LANES):
        winners = lane_bits(load(contest.values + start) >= peak)
        if winners:
            return int(start + trailing_zeros(winners))
    return 0


@kernel
def _adjust(values: Pointer, draw: Record, extras: int) -> None:
    for index in range(draw.adjustment_count):
        entry = extras + 4 * draw.adjustments + index * ADJUSTMENT_BYTES
        token, penalty, shift = int32s(entry)[0], floats(entry)[1], floats(entry)[2]
        old = values[token]
        values[token] = (old / penalty if old > 0 else old * penalty) + shift
    if draw.mask >= 0:
        mask = int32s(extras) + draw.mask
        for start in range(0, draw.vocabulary, LANES):
            allowed = (splat(mask[start // 32]) >> (lane_numbers() + start % 32)) & 1
            store(values + start, where(allowed > 0, load(values + start), -math.inf))


@kernel
def _score(contest: Contest, draw: Record) -> int:
    """Filter the contenders and add their noise. Returns how many are left."""
    count = draw.vocabulary
    if draw.temperature:
        if draw.top_k:
            count = _keep_top_k(contest, count, draw.top_k)
        peak = _peak(contest.values, count)
        if draw.top_p < 1:
            count = _keep_top_p(contest, count, peak, draw)
        if draw.log_min_p > -math.inf:
            count = _keep_from(contest, count, peak + draw.temperature * draw.log_min_p)
        _add_noise(contest, count, peak, draw)
    return int(count)


@kernel
def _margin(contest: Contest, count: int, winner: int, draw: Record) -> float:
    """By how much, in logits, the winner leads."""
    best, contest.values[winner] = contest.values[winner], -math.inf
    return float((best - _peak(contest.values, count)) * (draw.temperature or 1.0))


@kernel
def _report(contest: Contest, logits: Pointer, width: int, draw: Record, result: int) -> None:
    ids, logprobs = int32s(result), floats(result) + 1  # in pairs
    peak = _peak(logits, width)
    normalizer = peak + scalar_log(_weigh(logits, width, peak, 1.0, contest.weights))
    logprobs[0] = logits[ids[0]] - normalizer
    if draw.logprobs:
        _enter(contest, logits, draw.vocabulary)
        count = _keep_top_k(contest, draw.vocabulary, draw.logprobs)
        for rank in range(1, draw.logprobs + 1):
            index = _winner(contest, count)
            ids[2 * rank], logprobs[2 * rank] = (
                contest.ids[index],
                contest.values[index] - normalizer,
            )
            contest.values[index] = -math.inf


@kernel
def draw_token(op: Record, state: Record, row: int, draw: Record, scratch: int) -> None:
    logits, room = floats(op.source) + row * op.source_stride, padded(op.inputs) + LANES
    contest = Contest(floats(scratch), int32s(scratch) + room, floats(scratch) + 2 * room)
    result = state.results + 4 * row * RESULT_WORDS
    if not _all_finite(logits, op.inputs):
        int32s(result)[0] = NO_TOKEN
        return
    int32s(result)[0] = draw.forced
    if draw.forced < 0:
        _enter(contest, logits, draw.vocabulary)
        _adjust(contest.values, draw, state.extras)
        count = _score(contest, draw)
        winner = _winner(contest, count)
        int32s(result)[0] = contest.ids[winner]
        if state.drafting:
            floats(result)[1] = _margin(contest, count, winner, draw)
            return
    if draw.logprobs >= 0:
        _report(contest, logits, op.inputs, draw, result)
