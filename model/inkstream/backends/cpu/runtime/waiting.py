"""How the threads of a team claim tasks, wait for each other, sleep and wake.

They share a `board` of int64 fields, and a pipe on which idle helpers sleep.
"""

from numba import types

from inkstream.backends.cpu.simd.compiler import inlined, kernel
from inkstream.backends.cpu.simd.pointers import (
    CACHE_LINE,
    Pointer,
    atomic_add,
    atomic_read,
    atomic_swap,
)

# The board's fields, a cache line apart.
UNCLAIMED, DONE, SLEEPERS, DISMISSED, RESTING, READ_END, WRITE_END, BOARD_SIZE = (
    index * CACHE_LINE // 8 for index in range(8)
)

SPINS_BEFORE_YIELDING = 100_000
"""Longer than most tasks: on a shared core, a yield gives away a time slice with a task in hand."""

YIELDS_BEFORE_SLEEPING = 1000

_yield_core = types.ExternalFunction("sched_yield", types.int32())
_read, _write = (
    types.ExternalFunction(name, types.int64(types.int32, types.int64, types.int64))
    for name in ("read", "write")
)


@kernel
def begin_step(board: Pointer, tasks: int, scratch: int) -> None:
    """Offer a step's tasks, and wake each sleeping helper with a byte of any value."""
    atomic_swap(board + DONE, 0)
    atomic_swap(board + UNCLAIMED, tasks)
    for _ in range(atomic_swap(board + SLEEPERS, 0)):
        _write(board[WRITE_END], scratch, 1)


@inlined
def claim_task(board: Pointer) -> int:
    """How many tasks were unclaimed. If there were any, the first of them is now the caller's."""
    return atomic_add(board + UNCLAIMED, -1)


@inlined
def finish_task(board: Pointer) -> None:
    atomic_add(board + DONE, 1)


@kernel
def wait_until_done(board: Pointer, tasks: int) -> None:
    spins = 0
    while atomic_read(board + DONE) < tasks:
        spins += 1
        if spins > SPINS_BEFORE_YIELDING:
            _yield_core()  # the thread that is waited for may need this very core


@kernel
def await_step(board: Pointer, scratch: int) -> bool:
    """Linger in case a step follows at once, then sleep on the pipe. False if dismissed."""
    for _ in range(YIELDS_BEFORE_SLEEPING):
        if atomic_read(board + DISMISSED):
            return False
        if atomic_read(board + UNCLAIMED) > 0:
            return True
        if atomic_read(board + RESTING):  # another model has the cores
            break
        _yield_core()
    atomic_add(board + SLEEPERS, 1)
    _read(board[READ_END], scratch, 1)
    return True
