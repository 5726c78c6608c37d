"""Runs a step's instructions on any number of threads, without a lock.

Each instruction is cut into tasks, numbered on from those of the instruction before. A thread
claims the next number, waits until every task of earlier instructions is done, and does its own.
No thread is ever waited for unless it holds a task, so one that is late or asleep costs little.
"""

from numba import types

from inkstream.backends.cpu.kernels.attention import attend
from inkstream.backends.cpu.kernels.kv_cache import store_keys_and_values
from inkstream.backends.cpu.kernels.matmul import multiply
from inkstream.backends.cpu.kernels.rowwise import embed, keep_drawn, quantize_row
from inkstream.backends.cpu.kernels.sampler import draw_token
from inkstream.backends.cpu.records import Kind, Record, Records
from inkstream.backends.cpu.simd.compiler import entry_point, inlined, kernel
from inkstream.backends.cpu.simd.pointers import (
    CACHE_LINE,
    Pointer,
    atomic_add,
    atomic_read,
    atomic_swap,
    int8s,
    int64s,
)
from inkstream.backends.cpu.simd.vectors import LANES, padded

# Indices into `state.counters`, a cache line apart.
UNCLAIMED, DONE, SLEEPERS = (index * CACHE_LINE // 8 for index in range(3))
COUNTER_BYTES = 3 * CACHE_LINE

WAKE_UP, DISMISSED = range(2)
"""What a sleeping thread may read from its pipe."""

ROWS_PER_CACHE_LINE = CACHE_LINE // (2 * LANES)
"""Quantized rows that share their cache lines are best written by one thread."""

TASKS_PER_THREAD = 3
SPINS_BEFORE_YIELDING = 2000
YIELDS_BEFORE_SLEEPING = 1000

_yield_core = types.ExternalFunction("sched_yield", types.int32())
_read, _write = (
    types.ExternalFunction(name, types.int64(types.int32, types.int64, types.int64))
    for name in ("read", "write")
)


@inlined
def _rows(op: Record, state: Record) -> int:
    return int(state.draw_count if op.drawn_only else state.rows)


@kernel
def _plan(program: Records, state: Record) -> int:
    """Cut each instruction into tasks for the current step, and return their number."""
    total = 0
    for op in program:
        rows = _rows(op, state)
        if op.kind == Kind.MULTIPLY:
            op.units = padded(op.outputs) // LANES if rows else 0
        elif op.kind == Kind.STORE or op.kind == Kind.ATTEND:
            op.units = state.block_count * op.key_heads
        elif op.kind == Kind.QUANTIZE:
            op.units = -(-rows // ROWS_PER_CACHE_LINE)
        else:
            op.units = state.block_count if op.kind == Kind.EMBED else rows
        op.first_task = total
        op.tasks = min(op.units, TASKS_PER_THREAD * state.threads)
        total += op.tasks
    return total


@kernel
def _instruction_of(program: Records, task: int, guess: int) -> int:
    index = guess if program[guess].first_task <= task else 0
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
    op: Record,
    task: int,
    state: Record,
    blocks: Records,
    draws: Records,
    scratch: int,
) -> None:
    first, last = _first_unit(op, task), _first_unit(op, task + 1)
    for unit in range(first, last):
        if op.kind == Kind.MULTIPLY:
            multiply(op, state, _rows(op, state), unit * LANES, scratch)
        elif op.kind == Kind.EMBED:
            embed(op, state, blocks[unit])
        elif op.kind == Kind.QUANTIZE:
            start = unit * ROWS_PER_CACHE_LINE
            for row in range(start, min(start + ROWS_PER_CACHE_LINE, _rows(op, state))):
                quantize_row(op, state, row, scratch)
        elif op.kind == Kind.KEEP_DRAWN:
            keep_drawn(op, unit, draws[unit])
        elif op.kind == Kind.DRAW:
            draw_token(op, state, unit, draws[unit], scratch)
        else:
            block, head = divmod(unit, op.key_heads)
            if op.kind == Kind.STORE:
                store_keys_and_values(op, state, blocks[block], head, scratch)
            else:
                attend(op, state, blocks[block], head, scratch)


@kernel
def _wait_until_done(counters: Pointer, tasks: int) -> None:
    spins = 0
    while atomic_read(counters + DONE) < tasks:
        spins += 1
        if spins > SPINS_BEFORE_YIELDING:
            _yield_core()  # the thread that is waited for may need this very core


@kernel
def _await_step(counters: Pointer, alarm: int, scratch: int) -> bool:
    """Linger in case a step follows at once, then sleep on a pipe. False if dismissed."""
    for _ in range(YIELDS_BEFORE_SLEEPING):
        if atomic_read(counters + UNCLAIMED) > 0:
            return True
        _yield_core()
    atomic_add(counters + SLEEPERS, 1)
    return bool(_read(alarm, scratch, 1) != 1 or int8s(scratch)[0] != DISMISSED)


@entry_point
def work(
    program: Records,
    states: Records,
    blocks: Records,
    draws: Records,
    thread: int,
    alarm: int,
) -> None:
    """Thread 0 runs one step, and wakes the others through its end of the pipe `alarm`.

    They help with every step, and return only when they are dismissed.
    """
    state = states[0]
    counters, scratch = int64s(state.counters), state.scratch + thread * state.scratch_bytes
    total = 0
    if thread == 0:
        total = _plan(program, state)
        atomic_swap(counters + DONE, 0)
        atomic_swap(counters + UNCLAIMED, total)
        sleepers = atomic_swap(counters + SLEEPERS, 0)
        for _ in range(sleepers):
            int8s(scratch)[0] = WAKE_UP
            _write(alarm, scratch, 1)
    index, last = 0, program[len(program) - 1]
    while True:
        unclaimed = atomic_add(counters + UNCLAIMED, -1)
        if unclaimed > 0:
            task = last.first_task + last.tasks - unclaimed
            index = _instruction_of(program, task, index)
            op = program[index]
            _wait_until_done(counters, op.first_task)
            _do_task(op, task - op.first_task, state, blocks, draws, scratch)
            atomic_add(counters + DONE, 1)
        elif thread == 0:
            _wait_until_done(counters, total)
            return
        elif not _await_step(counters, alarm, scratch):
            return
