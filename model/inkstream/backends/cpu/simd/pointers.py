"""Pointers, prefetching and atomic counters for kernels."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from inkstream.backends.cpu.simd.compiler import intrinsic

Pointer: TypeAlias = Any
"""Indexed and offset in elements, as in C."""

CACHE_LINE = 64


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _pointer_to(element: Any) -> Callable[[int], Pointer]:
    @intrinsic
    def from_address(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return from_address


floats = _pointer_to(types.float32)
int8s = _pointer_to(types.int8)
uint8s = _pointer_to(types.uint8)
int16s = _pointer_to(types.int16)
int32s = _pointer_to(types.int32)
int64s = _pointer_to(types.int64)


def _type_of_offset(pointer: Any, count: Any) -> Any:
    offsets = isinstance(pointer, types.CPointer) and isinstance(count, types.Integer)
    return pointer if offsets else None


def _emit_offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


type_callable(operator.add)(lambda _: _type_of_offset)
lower_builtin(operator.add, types.CPointer, types.Integer)(_emit_offset)


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start moving the cache line at `pointer` closer. No address is invalid."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.bitcast(values[0], cgutils.voidptr_t)
        for_reading, second_level, data = map(cgutils.int32_t, (0, 2, 1))
        call_llvm(
            builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, second_level, data
        )

    return types.void(pointer), emit


def _atomic(operation: str) -> Callable[[Pointer, int], int]:
    @intrinsic
    def update(_: Any, counter: Any, operand: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.atomic_rmw(operation, values[0], values[1], "acq_rel")

        return types.int64(counter, types.int64), emit

    return update


# Each returns the counter's earlier value.
atomic_add = _atomic("add")
atomic_swap = _atomic("xchg")


@intrinsic
def atomic_read(_: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(values[0], "acquire", 8, typ=ir.IntType(64))

    return types.int64(counter), emit
