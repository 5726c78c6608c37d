"""The records through which Python hands work to the kernels. Arrays go by address."""

from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

from inkstream.backends.packed_draws import DRAW_FIELDS

Record: TypeAlias = Any
"""One element of an array of the types below, with its fields as attributes."""
Records: TypeAlias = Any

ADDRESS = np.dtype(np.int64, metadata={"address": True})
"""A field that is adjusted when a program's memory moves."""

OUTLIERS = 16
BLOCK_ROWS = 16
"""A span is cut into blocks of at most this many rows, to share it between threads."""

Kind = IntEnum(
    "Kind", "EMBED QUANTIZE MULTIPLY STORE ATTEND MERGE CONVOLVE RECUR ADD_NORMED KEEP_DRAWN DRAW"
)
ActivationCode = IntEnum("ActivationCode", "GELU TANH_GELU RELU SILU SIGMOID")  # 0 is none


def new_record(dtype: np.dtype[np.void], **fields: object) -> Record:
    """Fields that are left out are 0."""
    record = np.zeros(1, dtype).view(np.recarray)[0]
    for name, value in fields.items():
        record[name] = value
    return record


def _record(integers: str, floats: str = "", *others: Any) -> np.dtype[np.void]:
    """A star before a name makes the field an `ADDRESS`."""
    fields = [(name.lstrip("*"), ADDRESS if "*" in name else np.int64) for name in integers.split()]
    return np.dtype([*fields, *((name, np.float64) for name in floats.split()), *others])


MATRIX = _record(
    """
    number bits outputs inputs columns plane row_size extra_bytes work_size
    *weights *extras *scales *corrections *outliers *smoothing
    """
)
"""A packed matrix: its place in the order of packing, its sizes, and then its addresses.

In int16, an output's weights take `columns`, a plane `plane`, and a quantized row `row_size`.
An output also has `extra_bytes`, a scale and a correction. Quantizing needs `work_size` floats.
`outliers` lists the largest inputs, and inputs are multiplied by `smoothing` [inputs].
"""

INSTRUCTION = _record(
    """
    kind drawn_only
    *source source_stride inputs activation *factors factors_stride *samples
    *target target_stride outputs accumulate
    *bias *norm_weight *norm_bias centered keeps_norm
    *position_table rope_width heads key_heads head_size window kv_offset value_norm bidirectional
    original_context first_cell *filters taps ring group gated key_size *rates
    units first_task tasks
    """,
    "scale epsilon cap query_growth",
    ("matrix", MATRIX),
)
"""One operation over the step's rows, or with `drawn_only` over its drawn rows.

It reads `inputs` floats of each row at `source`, and writes or adds `outputs` to each at `target`.
An activated row is multiplied by its row at `factors`, and a delta rule's gates lie there.
For calibration, the rows that it quantizes are also copied to `samples` [rows, inputs].
An address of 0 means that there is none. `units` and the tasks are planned for each step.
"""

STATE = _record(
    """
    first end drafting rows block_count draw_count threads
    *tokens *block_tables *extras *results
    state_pages cells_per_page cell
    *kv page_bytes *partials *quantized *quantized_scales *corrections *scratch scratch_bytes
    """
)
"""The current step's instructions and size, and the memory that all instructions share."""

BLOCK = _record("first_row rows position block_table end rope_offset")
"""Consecutive rows of a span, which stops before position `end`.

Its block table begins at `state.block_tables[block_table]`.
"""

DRAW = np.dtype(list(DRAW_FIELDS.items()))
