"""Compiles kernels for another processor, without running them. Each command needs a new process.

python -m tests.backends.cpu.cross_compile loops TRIPLE PROCESSOR FEATURES
python -m tests.backends.cpu.cross_compile entry_point TRIPLE PROCESSOR FEATURES < request
"""

import inspect
import json
import os
import pickle
import sys
from importlib import import_module

import llvmlite.binding as llvm


def retarget(triple, processor, features):
    """Before numba is imported."""
    os.environ.update(NUMBA_CPU_NAME=processor, NUMBA_CPU_FEATURES=features)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = lambda: triple
    llvm.Target.from_default_triple = lambda: llvm.Target.from_triple(triple)


def loops():
    """Print the assembly of each format's widest loop."""
    from numba import typeof, types

    from inkstream.backends.cpu.formats.loops import Panel
    from inkstream.backends.cpu.formats.registry import FORMATS

    rows, extras, sums = map(types.CPointer, (types.int16, types.uint8, types.int32))
    panel = types.NamedTuple([rows, extras, *[typeof(0)] * 3], Panel)
    assembly = {}
    for bits, module in FORMATS.items():
        kernels = inspect.getclosurevars(module.multiply_panels.py_func).nonlocals
        kernel = kernels["sum_twins" if kernels["has_twins"] else "sum_many_tiles"]
        signature = (rows, types.int64, panel, sums, *[sums] * kernels["has_twins"])
        kernel.compile(signature)
        assembly[bits] = kernel.inspect_asm(signature)
    print(json.dumps(assembly))


def entry_point():
    """Put a kernel in the cache. The request is a pickle of its module, name and signature."""
    module, name, signature = pickle.load(sys.stdin.buffer)
    getattr(import_module(module), name).compile(signature)


if __name__ == "__main__":
    command, *target = sys.argv[1:]
    retarget(*target)
    {"loops": loops, "entry_point": entry_point}[command]()
