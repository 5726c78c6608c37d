"""Positions that are computed rather than learned: sinusoidal and rotary."""

import math

import numpy as np
import torch
from torch import Tensor

from inkstream import reproducible
from inkstream.spec import RopeSpec

SINUSOID_BASE = 10_000.0


def _frequencies(width: int, base: float, device: torch.device) -> Tensor:
    """Rounded to float32 at each step, as they are when a model is trained."""
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    powers = [reproducible.power(float(np.float32(base)), each) for each in exponents.tolist()]
    return 1.0 / torch.tensor(powers, dtype=torch.float32, device=device)


def _sinusoid_angles(positions: Tensor, width: int) -> Tensor:
    return positions[:, None] * _frequencies(width, SINUSOID_BASE, positions.device)


def _interleaved(even: Tensor, odd: Tensor, width: int) -> Tensor:
    return torch.stack([even, odd], dim=-1).flatten(1)[:, :width]


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[T] -> [T, width], with sines in the even columns and cosines in the odd ones."""
    angles = _sinusoid_angles(positions, width)
    return _interleaved(angles.sin(), angles.cos(), width)


def sinusoid_table(context: int, width: int) -> Tensor:
    """The `sinusoids` of every position, with the same bits on every machine."""
    angles = _sinusoid_angles(torch.arange(context), width).double().numpy()
    cos, sin = map(torch.from_numpy, reproducible.cos_and_sin(angles))
    return _interleaved(sin, cos, width).float()


def rotary_frequencies(rope: RopeSpec, device: torch.device, long: bool = False) -> Tensor:
    """[rope.width / 2]: the angle by which each pair turns from one position to the next."""
    frequencies = _frequencies(rope.width, rope.base, device)
    if scaling := rope.scaling:
        turns = scaling.original_max_position_embeddings * frequencies / math.tau
        band = scaling.high_freq_factor - scaling.low_freq_factor
        unscaled_share = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
        frequencies = (
            frequencies / scaling.factor * (1 - unscaled_share) + frequencies * unscaled_share
        )
    divisors = rope.long_divisors if long else rope.divisors
    return frequencies / frequencies.new_tensor(divisors) if divisors else frequencies


def rotations(rows: Tensor, rope: RopeSpec) -> Tensor:
    """[T] -> [T, rope.width]: these rows of RoPE's table, with the cosines and then the sines."""
    angles = rows[:, None] * rotary_frequencies(rope, rows.device)
    if rope.long_divisors:
        positions = rows[:, None] - rope.original_context
        long_angles = positions * rotary_frequencies(rope, rows.device, long=True)
        angles = torch.where(positions < 0, angles, long_angles)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * rope.gain


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """RoPE: turn each pair (i, i + W/2) of `heads` [..., T, D] as `rotation` [T, W] says."""
    cos, sin = rotation.to(heads.dtype).chunk(2, dim=-1)
    first, second, rest = heads.tensor_split([cos.shape[-1], rotation.shape[-1]], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
