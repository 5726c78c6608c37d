"""Kernels that take one row to a program."""

import triton.language as tl

from inkstream.backends import packed_draws
from inkstream.backends.cuda.kernels.common import await_turn, jit, normalized, write

RESULT_WORDS = tl.constexpr(packed_draws.RESULT_WORDS)


@jit
def embed(
    target: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    last_results: tl.tensor,
    token_vectors: tl.tensor,
    position_vectors: tl.tensor,
    scale: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    await_turn(chained)
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    token = tl.load(tokens + row)
    if token < 0:
        # A pending token. If its draw failed, so will its request, and any id will do till then.
        token = tl.maximum(tl.load(last_results + (-1 - token) * RESULT_WORDS), 0)
    columns = tl.arange(0, tile)
    inside = columns < width
    values = tl.load(token_vectors + token.to(tl.int64) * width + columns, inside).to(tl.float32)
    values *= scale
    if position_vectors is not None:
        position = tl.load(positions + row).to(tl.int64)
        values += tl.load(position_vectors + position * width + columns, inside)
    tl.store(target + row * width + columns, values, inside)


@jit
def normalize(
    target: tl.tensor,
    source: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    centered: tl.constexpr,
    epsilon: tl.constexpr,
    replaces_source: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    await_turn(chained)
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    columns = tl.arange(0, tile)[None, :]
    inside = columns < width
    values = tl.load(source + row * width + columns, inside, 0.0)
    values = normalized(values, columns, weight, bias, width, centered, epsilon)
    if replaces_source:
        tl.store(source + row * width + columns, values, inside)
    write(target + row * width + columns, values, inside, False)


@jit
def add_normed(
    target: tl.tensor,
    source: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    centered: tl.constexpr,
    epsilon: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    await_turn(chained)
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    columns = tl.arange(0, tile)[None, :]
    inside = columns < width
    values = tl.load(source + row * width + columns, inside, 0.0)
    values = normalized(values, columns, weight, bias, width, centered, epsilon)
    values += tl.load(target + row * width + columns, inside)
    if scale is not None:
        values *= tl.load(scale)
    tl.store(target + row * width + columns, values, inside)


@jit
def rescale(
    target: tl.tensor,
    source: tl.tensor,
    count: tl.tensor,
    factors: tl.tensor,
    scale: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """A row times `scale`, and times its row of any `factors`, in the target's type."""
    await_turn(chained)
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    columns = tl.arange(0, tile)
    places, inside = row * width + columns, columns < width
    values = tl.load(source + places, inside, 0.0).to(tl.float32) * scale
    if factors is not None:
        values *= tl.load(factors + places, inside, 0.0)
    write(target + places, values, inside, False)


@jit
def keep_drawn(
    target: tl.tensor,
    source: tl.tensor,
    count: tl.tensor,
    drawn_rows: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    await_turn(chained)
    index = tl.program_id(0)
    if index >= tl.load(count):
        return
    row = tl.load(drawn_rows + index)
    columns = tl.arange(0, tile)
    inside = columns < width
    values = tl.load(source + row * width + columns, inside)
    tl.store(target + index * width + columns, values, inside)
