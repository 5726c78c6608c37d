"""Samples of each matrix's inputs, taken while the model writes text of its own."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from inkstream.backends.cpu.backend import CpuBackend
from inkstream.backends.cpu.formats.aware import Samples
from inkstream.backends.cpu.image import EXACT, Image
from inkstream.backends.cpu.records import Kind
from inkstream.backends.interface import Capacity, Span, Step, pages_for
from inkstream.progress import Progress
from inkstream.sampling.draw import Draw
from inkstream.sampling.noise import noise_key
from inkstream.spec import ModelSpec

SEQUENCES, LENGTH = 16, 64
TEMPERATURE = 1.0
COMMON_TOKENS = 4096
"""First tokens are spread over so many ids. Tokenizers number their commonest tokens first."""
UNLIMITED_MB = 2**30


def sample_inputs(spec: ModelSpec, image: Image, threads: int) -> Samples:
    """Run the image's exact program, and return [samples, inputs] by each matrix's `number`."""
    program, latest, samples = image.programs[EXACT].copy(), {}, {}
    length = min(LENGTH, spec.context)
    for op in program:
        if op["kind"] == Kind.QUANTIZE:
            number, shape = int(op["matrix"]["number"]), (SEQUENCES, int(op["inputs"]))
            latest[number] = np.zeros(shape, np.float32)
            samples[number] = torch.empty(length, *shape, dtype=torch.bfloat16)
            op["samples"] = latest[number].ctypes.data
    taps = {rows.ctypes.data: rows.view(np.uint8) for rows in latest.values()}
    tapped = replace(image, programs={EXACT: program}, constants=image.constants | taps)
    capacity = Capacity(SEQUENCES, 0, threads, UNLIMITED_MB)

    with closing(CpuBackend(replace(spec, context=length), tapped, capacity)) as backend:
        state_pages = backend.capacity.state_pages
        tables = np.arange(SEQUENCES * (state_pages + pages_for(length))).reshape(SEQUENCES, -1)
        common = min(COMMON_TOKENS, spec.vocab_size)
        tokens = [common * row**2 // SEQUENCES**2 for row in range(SEQUENCES)]
        progress = Progress("Calibrating", length)
        for position in range(length):
            progress.advance()
            spans = [
                Span([token], position, table[state_pages:], table[:state_pages])
                for token, table in zip(tokens, tables.tolist(), strict=True)
            ]
            keys = [noise_key(0, row, position) for row in range(SEQUENCES)]
            draws = [Draw(spec.vocab_size, TEMPERATURE, key=key) for key in keys]
            drawn = backend.launch(Step(spans, [*range(SEQUENCES)], draws))()
            tokens = [max(each.token, 0) for each in drawn]  # damaged weights draw no token
            for number, rows in latest.items():
                samples[number][position] = torch.from_numpy(rows)
    return {number: each.flatten(0, 1) for number, each in samples.items()}
