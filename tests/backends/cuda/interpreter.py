"""A stand-in for `Gpu` that runs the kernels on CPU tensors. Needs TRITON_INTERPRET=1."""

from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

MMA_DEPTH = 16
_patch_language, _patched_modules = interpreter._patch_lang, set()


def _dot(builder, left, right, sums, *options):
    """Sums as tensor cores do, 16 products at a time. BLAS rounds a row by its place in a tile."""
    total = sums.data
    for start in range(0, len(right.data), MMA_DEPTH):
        part = slice(start, start + MMA_DEPTH)
        total = (total + left.data[:, part].astype(float) @ right.data[part]).astype(np.float32)
    return interpreter.TensorHandle(total, tl.float32)


def _patch_language_once(function):
    """The interpreter would do this again at every call of a helper, for most of its time."""
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        _patch_language(function)
        tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # for Triton 3.6
    return SimpleNamespace(restore=lambda: None)


interpreter.InterpreterBuilder.create_dot = _dot
interpreter._patch_lang = _patch_language_once


class InterpretedGpu:
    """As late as a GPU may be: queued work runs only once something waits for it."""

    device = torch.device("cpu")

    def __init__(self, free_bytes=2**23):
        self.free_bytes = lambda: free_bytes
        self._queue = deque()
        self._targets = []
        self._recording = None
        self._active = False

    @contextmanager
    def active(self):
        self._active = True
        yield
        self._active = False

    def run(self, kernel, grid, *arguments, **named):
        if self._recording is not None:  # any other launch is a warm-up with no real rows
            self._recording.append(partial(kernel[grid], *arguments, **named, chained=False))

    def record(self, work):
        """Like a graph, this keeps the launches with their arguments, and no Python around them."""
        launches = self._recording = []
        work()
        self._recording = None
        return lambda: self._enqueue(*launches)

    def upload(self, source, target):
        self._targets.append(target)  # on a GPU, memory that is freed outlasts the queued work
        self._enqueue(partial(target.copy_, source.clone()))

    def copy_rows(self, table, source, target):
        self._enqueue(lambda: table.index_copy_(0, target, table[source]))

    def download(self, source):
        copies = []
        self._enqueue(lambda: copies.append(source.clone()))

        def wait():
            while not copies:
                self._advance()
            return copies[0]

        return wait

    def finish(self):
        while self._queue:
            self._advance()

    def _enqueue(self, *jobs):
        assert self._active
        self._queue.extend(jobs)

    def _advance(self):
        with np.errstate(all="ignore"):  # lanes that are masked off compute with infinities
            self._queue.popleft()()
