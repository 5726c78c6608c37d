"""The rotary position embeddings that a config.json asks for."""

import math
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from inkstream.checkpoints.families.family import positive_number, refuse_settings
from inkstream.checkpoints.files import Settings
from inkstream.errors import CheckpointError
from inkstream.layer_kinds import RotaryScaling
from inkstream.reproducible import log
from inkstream.spec import RopeSpec

ORIGINAL_CONTEXT = "original_max_position_embeddings"


def rope_settings(settings: Settings) -> Settings:
    """Newer configs have `rope_parameters`; older ones `rope_theta` and `rope_scaling`."""
    refuse_settings(settings, "rope_interleaved")
    rope = settings | (settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    original = settings.get(ORIGINAL_CONTEXT) or rope.get(ORIGINAL_CONTEXT)
    return rope | {
        "rope_type": rope.get("rope_type", rope.get("type", "default")),
        ORIGINAL_CONTEXT: original or settings.get("max_position_embeddings"),
    }


def read_rope(settings: Settings, head_size: int) -> RopeSpec:
    rope = rope_settings(settings)
    if (kind := rope["rope_type"]) not in _KINDS:
        raise CheckpointError(
            f"rope_type {kind!r} is not supported. Use one of: {', '.join(_KINDS)}"
        )
    share = rope.get("partial_rotary_factor")
    width = int(head_size * (1 if share is None else share))
    plain = RopeSpec(width, positive_number(rope, "rope_theta", 10_000.0))
    if rope.get("llama_4_scaling_beta"):
        growth = positive_number(rope, "llama_4_scaling_beta")
        plain = replace(plain, original_context=_original_context(rope), query_growth=growth)
    if kind == "proportional":
        return _proportional(plain, rope, head_size)
    return _SCALINGS[kind](plain, rope)


def _llama3(plain: RopeSpec, rope: Settings) -> RopeSpec:
    numbers: list[Any] = [positive_number(rope, field.name) for field in fields(RotaryScaling)]
    return replace(plain, scaling=RotaryScaling(*numbers))


def _linear(plain: RopeSpec, rope: Settings) -> RopeSpec:
    return replace(plain, divisors=(positive_number(rope, "factor"),) * (plain.width // 2))


def _proportional(plain: RopeSpec, rope: Settings, head_size: int) -> RopeSpec:
    """Pairs and frequencies are those of a whole head, but the slow pairs stand still."""
    turning, factor = plain.width // 2, positive_number(rope, "factor", 1.0)
    divisors = tuple(factor if pair < turning else math.inf for pair in range(head_size // 2))
    return replace(plain, width=head_size, divisors=divisors)


def _yarn(plain: RopeSpec, rope: Settings) -> RopeSpec:
    """Fast pairs keep their frequency, slow ones are slowed by the factor, with a ramp between."""
    factor = _stretch(rope)

    def pair_that_turns(times: float) -> float:
        wavelength = positive_number(rope, ORIGINAL_CONTEXT) / times
        return plain.width / 2 * log(wavelength / math.tau) / log(plain.base)

    def gain(slope: float) -> float:
        return 1 + 0.1 * slope * log(max(factor, 1))

    fast, slow = (pair_that_turns(rope.get(key) or usual) for key, usual in _YARN_TURNS.items())
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, plain.width - 1)
    ramp = ((pair - fast) / (slow - fast or 0.001) for pair in range(plain.width // 2))
    divisors = tuple(1 / (1 + min(max(share, 0), 1) * (1 / factor - 1)) for share in ramp)
    above, below = rope.get("mscale"), rope.get("mscale_all_dim")
    usual = gain(above) / gain(below) if above and below else gain(1)
    return replace(plain, divisors=divisors, gain=_gain(rope, usual))


def _longrope(plain: RopeSpec, rope: Settings) -> RopeSpec:
    def factors(name: str) -> tuple[float, ...]:
        if len(rope[name]) != plain.width // 2 or not all(factor > 0 for factor in rope[name]):
            raise ValueError(f"{name} must be {plain.width // 2} positive numbers")
        return tuple(rope[name])

    short, long, original = factors("short_factor"), factors("long_factor"), _original_context(rope)
    growth = log(max(_stretch(rope), 1)) / log(original)
    spec = replace(plain, divisors=short, gain=_gain(rope, math.sqrt(1 + growth)))
    return spec if long == short else replace(spec, original_context=original, long_divisors=long)


def _original_context(rope: Settings) -> int:
    return math.ceil(positive_number(rope, ORIGINAL_CONTEXT))


def _stretch(rope: Settings) -> float:
    if rope.get("factor") is not None:
        return positive_number(rope, "factor")
    context = positive_number(rope, "max_position_embeddings")
    return context / positive_number(rope, ORIGINAL_CONTEXT)


def _gain(rope: Settings, usual: float) -> float:
    given = rope.get("attention_factor") is not None
    return positive_number(rope, "attention_factor") if given else usual


_YARN_TURNS = {"beta_fast": 32, "beta_slow": 1}
_SCALINGS: dict[str, Callable[[RopeSpec, Settings], RopeSpec]] = {
    "default": lambda plain, rope: plain,
    "llama3": _llama3,
    "linear": _linear,
    "yarn": _yarn,
    "longrope": _longrope,
}
_KINDS = (*_SCALINGS, "proportional")
