"""Runs a step's instructions on any number of threads, without a lock.

Each instruction is cut into tasks, numbered on from those of the instruction before. A thread
claims the next number, waits until every task of earlier instructions is done, and does its own.
No thread is ever waited for unless it holds a task, so one that is late or asleep costs little.
"""

from inkstream.backends.cpu.kernels.attention import (
    attend,
    attention_units,
    is_split,
    merge_segments,
)
from inkstream.backends.cpu.kernels.kv_cache import store_keys_and_values
from inkstream.backends.cpu.kernels.matmul import multiply
from inkstream.backends.cpu.kernels.recurrence import convolve, recur, span_end
from inkstream.backends.cpu.kernels.rowwise import add_normed, embed, keep_drawn, prepare_row
from inkstream.backends.cpu.kernels.sampler import draw_token
from inkstream.backends.cpu.records import Kind, Record, Records
from inkstream.backends.cpu.runtime.waiting import (
    await_step,
    begin_step,
    claim_task,
    finish_task,
    wait_until_done,
)
from inkstream.backends.cpu.simd.compiler import entry_point, inlined, kernel
from inkstream.backends.cpu.simd.pointers import CACHE_LINE, int64s
from inkstream.backends.cpu.simd.vectors import LANES, padded

ROWS_PER_CACHE_LINE = CACHE_LINE // (2 * LANES)
"""Quantized rows that share their cache lines are best written by one thread."""

TASKS_PER_THREAD = 3


@inlined
def _rows(op: Record, state: Record) -> int:
    return int(state.draw_count if op.drawn_only else state.rows)


@kernel
def _plan(program: Records, state: Record, blocks: Records) -> int:
    """Cut each instruction into tasks for the current step, and return their number."""
    total = 0
    for index in range(state.first, state.end):
        op = program[index]
        rows = _rows(op, state)
        if op.kind == Kind.MULTIPLY:
            op.units = padded(op.outputs) // LANES if rows else 0
        elif op.kind == Kind.STORE:
            op.units = state.block_count * op.key_heads
        elif op.kind == Kind.ATTEND:
            op.units = attention_units(op, state, blocks)
        elif op.kind == Kind.MERGE:
            op.units = state.block_count * op.heads if is_split(program[index - 1], state) else 0
        elif op.kind == Kind.CONVOLVE or op.kind == Kind.RECUR:
            op.units = state.block_count * op.heads
        elif op.kind == Kind.QUANTIZE:
            op.units = -(-rows // ROWS_PER_CACHE_LINE)
        else:
            op.units = state.block_count if op.kind == Kind.EMBED else rows
        op.first_task = total
        op.tasks = min(op.units, TASKS_PER_THREAD * state.threads)
        total += op.tasks
    return total


@kernel
def _instruction_of(program: Records, state: Record, task: int, guess: int) -> int:
    known = state.first <= guess < state.end and program[guess].first_task <= task
    index = guess if known else int(state.first)
    while task >= program[index].first_task + program[index].tasks:
        index += 1
    return index


@kernel
def _first_unit(op: Record, task: int) -> int:
    """Tasks shrink towards an instruction's end, so that the threads finish it together."""
    spare, later = op.units - op.tasks, op.tasks - task
    return int(task + spare - spare * later * later // (op.tasks * op.tasks))


@kernel
def _do_task(
    op: Record, task: int, state: Record, blocks: Records, draws: Records, scratch: int
) -> None:
    first, last = _first_unit(op, task), _first_unit(op, task + 1)
    if op.kind == Kind.ATTEND:
        attend(op, state, blocks, first, last, scratch)
        return
    for unit in range(first, last, 2 if op.kind == Kind.MULTIPLY else 1):
        if op.kind == Kind.MULTIPLY:
            multiply(op, state, _rows(op, state), unit * LANES, min(2, last - unit), scratch)
        elif op.kind == Kind.EMBED:
            embed(op, state, blocks[unit])
        elif op.kind == Kind.QUANTIZE:
            start = unit * ROWS_PER_CACHE_LINE
            for row in range(start, min(start + ROWS_PER_CACHE_LINE, _rows(op, state))):
                prepare_row(op, state, row, scratch)
        elif op.kind == Kind.ADD_NORMED:
            add_normed(op, unit, scratch)
        elif op.kind == Kind.CONVOLVE or op.kind == Kind.RECUR:
            # A span's first block stands for all of it. In this order, tasks get equal shares.
            head, start = divmod(unit, state.block_count)
            for block in range(start, span_end(state, blocks, start)):
                if op.kind == Kind.CONVOLVE:
                    convolve(op, state, blocks[block], head)
                else:
                    following = blocks[min(block + 1, state.block_count - 1)]
                    recur(op, state, blocks[block], following, head, scratch)
        elif op.kind == Kind.KEEP_DRAWN:
            keep_drawn(op, unit, draws[unit])
        elif op.kind == Kind.DRAW:
            draw_token(op, state, unit, draws[unit], scratch)
        elif op.kind == Kind.MERGE:
            merge_segments(op, state, blocks, unit // op.heads, unit % op.heads)
        else:
            block, head = divmod(unit, op.key_heads)
            store_keys_and_values(op, state, blocks[block], head, scratch)


@entry_point
def work(
    program: Records,
    states: Records,
    blocks: Records,
    draws: Records,
    board_address: int,
    thread: int,
) -> None:
    """Thread 0 runs one step. The others help with every step, until they are dismissed."""
    state = states[0]
    board, scratch = int64s(board_address), state.scratch + thread * state.scratch_bytes
    total = 0
    if thread == 0:
        total = _plan(program, state, blocks)
        begin_step(board, total, scratch)
    index = 0
    while True:
        unclaimed = claim_task(board)
        if unclaimed > 0:
            last = program[state.end - 1]
            task = last.first_task + last.tasks - unclaimed
            index = _instruction_of(program, state, task, index)
            op = program[index]
            wait_until_done(board, op.first_task)
            _do_task(op, task - op.first_task, state, blocks, draws, scratch)
            finish_task(board)
        elif thread == 0:
            wait_until_done(board, total)
            return
        elif not await_step(board, scratch):
            return
