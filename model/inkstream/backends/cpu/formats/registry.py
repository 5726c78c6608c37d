"""What a weight format must define, and kernels that call the format of the matrix at hand."""

from collections.abc import Callable
from typing import Any, Protocol

from inkstream.backends.cpu.formats import int4, int8, int16
from inkstream.backends.cpu.formats.quantize import Side
from inkstream.backends.cpu.records import Record
from inkstream.backends.cpu.simd.compiler import inlined
from inkstream.backends.cpu.simd.pointers import Pointer


class Format(Protocol):
    """A module with these functions. All but `sizes` are kernels."""

    def sizes(self, inputs: int) -> dict[str, int]:
        """The `columns` and `row_size` of a `MATRIX`, and any `extra_bytes` and `work_size`."""

    def quantize_row(
        self, matrix: Record, row: Pointer, side: Side, target: Pointer, work: Pointer
    ) -> tuple[float, int]:
        """Write floats [inputs] as a quantized row, and return its scale and its correction."""

    def unpack_row(self, matrix: Record, output: int, target: Pointer) -> None:
        """Read a row of weights back as floats [inputs], without its scale."""

    def multiply_panels(
        self, matrix: Record, first: int, count: int, x: Pointer, rows: int, sums: Pointer
    ) -> None:
        """Quantized rows times one panel or two, from the output `first` on.

        It writes int32 [count, rows + 1, 16], which still include both sides' corrections.
        """


FORMATS: dict[int, Format] = {16: int16, 8: int8, 4: int4}
"""By the bits of a weight."""


def _dispatch(name: str, formats: list[int]) -> Callable[..., Any]:
    bits, *others = formats
    own: Callable[..., Any] = getattr(FORMATS[bits], name)
    if not others:
        return own
    other = _dispatch(name, others)
    return inlined(
        lambda matrix, *rest: own(matrix, *rest) if matrix.bits == bits else other(matrix, *rest)
    )


quantize_row, unpack_row, multiply_panels = (
    _dispatch(name, [*FORMATS]) for name in ("quantize_row", "unpack_row", "multiply_panels")
)
pack_row = _dispatch("pack_row", [bits for bits in FORMATS if hasattr(FORMATS[bits], "pack_row")])
"""Puts a quantized row of weights in its panel, in the formats that need no calibration."""
