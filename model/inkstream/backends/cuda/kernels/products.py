"""The matrix product, with its bias, activation, gate and residual.

Every tile sums its inputs in rising order, 16 at a time, with the one instruction `mma.m16n8k16`.
So tiles may change with the number of rows, and a row's result does not.
"""

import triton.language as tl

from inkstream.backends.cuda.kernels.common import await_turn, jit, write

LINE = tl.constexpr(64)  # weights in a line of the L2 cache


@jit
def multiply(
    target: tl.tensor,
    source: tl.tensor,
    count: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    target_stride: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    add: tl.constexpr,
    cap: tl.constexpr,
    source_unit: tl.constexpr,
    target_unit: tl.constexpr,
    row_tile: tl.constexpr,
    output_tile: tl.constexpr,
    input_tile: tl.constexpr,
    prefetch_tile: tl.constexpr,
    chained: tl.constexpr,
) -> None:
    """`matrix` is [outputs, inputs]. If `gated`, as many rows again follow, which those gate.

    A unit is what a stored 1 stands for.
    """
    columns = (tl.program_id(1) * output_tile + tl.arange(0, output_tile)).to(tl.int64)[None, :]
    if chained and prefetch_tile >= LINE:  # no kernel writes weights, so they need not wait
        lines = tl.minimum(tl.arange(0, prefetch_tile // LINE)[:, None] * LINE, inputs - 1)
        _prefetch(matrix + tl.minimum(columns, outputs - 1) * inputs + lines)
        if gated:
            _prefetch(matrix + (outputs + tl.minimum(columns, outputs - 1)) * inputs + lines)
    await_turn(chained)
    # Programs that start together take the same weights, which then leave memory only once.
    first_row, row_count = tl.program_id(0) * row_tile, tl.load(count)
    if first_row >= row_count:
        return
    rows = (first_row + tl.arange(0, row_tile)).to(tl.int64)[:, None]
    real_rows, real_columns = rows < row_count, columns < outputs

    sums = tl.full((row_tile, output_tile), 0.0, tl.float32)
    gated_sums = sums
    for start in range(0, inputs, input_tile):
        along = start + tl.arange(0, input_tile)
        across, down = along[None, :], along[:, None]
        values = tl.load(source + rows * inputs + across, real_rows & (across < inputs), 0.0)
        weights, inside = matrix + columns * inputs + down, real_columns & (down < inputs)
        sums = tl.dot(values, tl.load(weights, inside, 0.0), sums)
        if gated:
            gated_sums = tl.dot(
                values, tl.load(weights + outputs * inputs, inside, 0.0), gated_sums
            )

    if source_unit != 1:
        sums *= source_unit
        gated_sums *= source_unit
    if bias is not None:
        sums += tl.load(bias + columns, real_columns, 0.0)
        if gated:
            gated_sums += tl.load(bias + outputs + columns, real_columns, 0.0)
    if activation is not None:
        sums = _activated(sums, activation)
    if gated:
        sums *= gated_sums
    if cap is not None:
        sums = (2 * tl.sigmoid(sums * (2 / cap)) - 1) * cap  # a tanh
    if target_unit != 1:
        sums *= 1 / target_unit
    write(target + rows * target_stride + columns, sums, real_rows & real_columns, add)


@jit
def _prefetch(addresses: tl.tensor) -> None:
    code: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r,l", [addresses.to(tl.int64)], tl.int32, False, 1)


@jit
def _activated(x: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == "relu":
        y = tl.where(x < 0, 0.0, x)  # a maximum would drop NaN
    elif activation == "silu":
        y = x * tl.sigmoid(x)
    elif activation == "sigmoid":
        y = tl.sigmoid(x)
    elif activation == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        tl.static_assert(activation == "tanh_gelu")
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # 2 sqrt(2 / pi)
    return y
