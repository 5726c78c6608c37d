"""Vectors of 16 lanes as numba values, so that kernels can be ordinary Python.

LLVM fits them to the host: one register with AVX-512, two with AVX2, four on Arm. Operators work
lane by lane, and a number beside a vector is copied to every lane. Integer lanes wrap around,
and `>>` shifts zeros in.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from inkstream.backends.cpu.simd.compiler import inlined, intrinsic, shared
from inkstream.backends.cpu.simd.pointers import Pointer, call_llvm

LANES = 16

Vector: TypeAlias = Any


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"vector({element})")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


register_model(_VectorType)(_VectorModel)
FLOATS, INTEGERS, FLAGS = map(_VectorType, (types.float32, types.int32, types.boolean))


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    """LLVM's vector of the given lanes, which count through `first` and then `second`."""
    picks = ir.Constant(ir.VectorType(cgutils.int32_t, len(lanes)), lanes)
    return builder.shuffle_vector(first, second, picks)


def repeat(builder: Any, number: Any) -> Any:
    """LLVM's vector with `number` in every lane."""
    empty = ir.Constant(ir.VectorType(number.type, LANES), ir.Undefined)
    one = builder.insert_element(empty, number, cgutils.int32_t(0))
    return shuffle(builder, one, one, [0] * LANES)


def _as_vectors(context: Any, builder: Any, kinds: Any, values: Any, vector: Any) -> list[Any]:
    return [
        value
        if isinstance(kind, _VectorType)
        else repeat(builder, context.cast(builder, value, kind, vector.element))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _first_vector(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, _VectorType)), None)


def _define_operator(function: Any, on_floats: str | None, on_integers: str | None) -> None:
    """Instructions are named as in llvmlite's builder; a comparison by its symbol."""
    compares = function in (operator.lt, operator.gt, operator.ge)

    def result_type(left: Any, right: Any) -> Any:
        vector = _first_vector(left, right)
        return FLAGS if vector and compares else vector

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _first_vector(*signature.args)
        operands = _as_vectors(context, builder, signature.args, values, vector)
        name = on_floats if vector == FLOATS else on_integers
        if compares:
            compare = builder.fcmp_ordered if vector == FLOATS else builder.icmp_signed
            return compare(name, *operands)
        return getattr(builder, str(name))(*operands)

    type_callable(function)(lambda _: result_type)
    lower_builtin(function, _VectorType, _VectorType)(emit)
    lower_builtin(function, _VectorType, types.Number)(emit)
    lower_builtin(function, types.Number, _VectorType)(emit)


for _definition in [
    (operator.add, "fadd", "add"),
    (operator.iadd, "fadd", "add"),
    (operator.sub, "fsub", "sub"),
    (operator.mul, "fmul", "mul"),
    (operator.truediv, "fdiv", None),
    (operator.and_, None, "and_"),
    (operator.xor, None, "xor"),
    (operator.lshift, None, "shl"),
    (operator.rshift, None, "lshr"),
    (operator.lt, "<", "<"),
    (operator.gt, ">", ">"),
    (operator.ge, ">=", ">="),
]:
    _define_operator(*_definition)


def _lanewise(result: Any, build: Callable[..., Any]) -> Callable[..., Any]:
    """An emitter that turns numbers into vectors of type `result` and calls `build` on them."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return build(builder, *_as_vectors(context, builder, signature.args, values, result))

    return emit


def _float_function(name: str) -> Callable[..., Any]:
    return lambda builder, *x: call_llvm(builder, f"llvm.{name}.v{LANES}f32", x[0].type, *x)


def _conversion(result: Any, instruction: str) -> Callable[[Vector], Vector]:
    @intrinsic
    def convert(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return getattr(builder, instruction)(values[0], context.get_value_type(result))

        return result(vector), emit

    return convert


to_floats = _conversion(FLOATS, "sitofp")
to_integers = _conversion(INTEGERS, "fptosi")
narrow = _conversion(_VectorType(types.int16), "trunc")
bits_of = _conversion(INTEGERS, "bitcast")
from_bits = _conversion(FLOATS, "bitcast")


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """A vector of float32 or int32, as `number` is a float or an integer."""
    result = FLOATS if isinstance(number, types.Float) else INTEGERS
    return result(number), _lanewise(result, lambda builder, vector: vector)


@intrinsic
def lane_numbers(_: Any) -> Any:
    return INTEGERS(), lambda *_: ir.Constant(
        ir.VectorType(cgutils.int32_t, LANES), [*range(LANES)]
    )


@intrinsic
def where(_: Any, flags: Any, chosen: Any, otherwise: Any) -> Any:
    result = _first_vector(chosen, otherwise) or FLOATS
    return result(flags, chosen, otherwise), _lanewise(result, ir.IRBuilder.select)


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Rounded once where the host can, and always the same way on one host."""
    return FLOATS(left, right, addend), _lanewise(FLOATS, _float_function("fmuladd"))


def _float_operation(name: str) -> Callable[[Vector], Vector]:
    @intrinsic
    def operate(_: Any, vector: Any) -> Any:
        return FLOATS(vector), _lanewise(FLOATS, _float_function(name))

    return operate


magnitude, rounded, ceiling, square_root = map(_float_operation, ("fabs", "rint", "ceil", "sqrt"))


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Callable[[Vector], float]:
    @intrinsic
    def reduce(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            (rest,) = values
            while half := rest.type.count // 2:
                low = shuffle(builder, rest, rest, [*range(half)])
                rest = combine(builder, low, shuffle(builder, rest, rest, [*range(half, 2 * half)]))
            return builder.extract_element(rest, cgutils.int32_t(0))

        return vector.element(vector), emit

    return reduce


def _add(builder: Any, first: Any, second: Any) -> Any:
    add = builder.add if isinstance(first.type.element, ir.IntType) else builder.fadd
    return add(first, second)


lane_sum = _reduction(_add)
lane_max = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def lane_bits(_: Any, flags: Any) -> Any:
    """An integer whose bit i is lane i."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(LANES)), ir.IntType(64))

    return types.int64(FLAGS), emit


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(builder.bitcast(values[0], vector.as_pointer()), align=1)

    return _VectorType(pointer.dtype)(pointer), emit


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[1], builder.bitcast(values[0], values[1].type.as_pointer()), align=1)

    return types.void(pointer, _VectorType(pointer.dtype)), emit


@inlined
def load_some(pointer: Pointer, count: int, filler: float) -> Vector:
    """The first `count` floats, then `filler`. A whole vector must still be readable."""
    return load(pointer) if count >= LANES else where(lane_numbers() < count, load(pointer), filler)


@inlined
def maximum(first: Vector, second: Vector) -> Vector:
    """Where either is NaN, `second`."""
    return where(first > second, first, second)


@shared
def padded(count: int) -> int:
    """`count`, rounded up to whole vectors."""
    return -(-count // LANES) * LANES
