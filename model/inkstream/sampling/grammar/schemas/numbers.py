"""The numbers within some bounds as a Lark terminal, with no endless runs of digits."""

import math
from fractions import Fraction

from inkstream.sampling.grammar.schemas.branches import Branch

WHOLE_DIGITS = 39  # as many as 128 bits have
DECIMALS = 20

_WHOLE = f"(0|[1-9][0-9]{{0,{WHOLE_DIGITS - 1}}})"
_FRACTION = rf"(\.[0-9]{{1,{DECIMALS}}})?"
_LARGEST = Fraction(10**308)


def bounds(branch: Branch, whole: bool) -> tuple[Fraction, Fraction]:
    """The least and the greatest number allowed. An exclusive bound holds of floats too."""

    def least(inclusive: list[float], exclusive: list[float]) -> Fraction:
        inclusive, exclusive = (
            [max(-1e308, min(bound, 1e308)) for bound in each] for each in (inclusive, exclusive)
        )
        beyond = [
            math.floor(bound) + 1 if whole else math.nextafter(bound, math.inf)
            for bound in exclusive
        ]
        bound = max((Fraction(str(bound)) for bound in inclusive + beyond), default=-_LARGEST)
        return Fraction(math.ceil(bound)) if whole else bound

    upper = ([-bound for bound in branch.each(name)] for name in ("maximum", "exclusiveMaximum"))
    return least(branch.each("minimum"), branch.each("exclusiveMinimum")), -least(*upper)


def number_terminal(low: Fraction, high: Fraction, whole: bool) -> str | None:
    """None if no number lies between the bounds."""
    tiny = Fraction(1, 10**307)  # keeps out -0
    options = _magnitudes(max(low, Fraction(0)), high, whole)
    options += [f'"-" {each}' for each in _magnitudes(max(-high, tiny), -low, whole)]
    return " | ".join(options) or None


def _magnitudes(low: Fraction, high: Fraction, whole: bool) -> list[str]:
    scale = 1 if whole else 10**DECIMALS
    ceiling = 10**WHOLE_DIGITS * scale
    first, last = math.ceil(low * scale), math.floor(high * scale)
    options = []
    if first <= last and first < ceiling:
        parts = [f"/{_WHOLE}{'' if whole else _FRACTION}/"]
        parts += [f"/{_at_least(first, scale)}/"] if first else []
        parts += [f"~/{_at_least(last + 1, scale)}/"] if last + 1 < ceiling else []
        options.append(f"({' & '.join(parts)})")
    if not whole and low <= high and high > 0:
        # An exponent is allowed where its whole decade is.
        lowest = math.floor(math.log10(low)) - 1 if low > 1e-307 else -307
        lowest = next(power for power in range(lowest, 999) if Fraction(10) ** power >= low)
        highest = math.floor(math.log10(high)) + 1 if high > 1e-307 else -999
        highest = next(p for p in range(highest, -1999, -1) if Fraction(10) ** p <= high) - 1
        for sign, least, most in ((r"\+?", lowest, highest), ("-", -highest, -lowest)):
            if (least := max(least, 0)) <= most:
                power = (
                    f"/0|[1-9][0-9]{{0,2}}/ & /{_at_least(least, 1)}/ & ~/{_at_least(most + 1, 1)}/"
                )
                options.append(f"(/[1-9]{_FRACTION}[eE]{sign}0?/ ({power}))")
    return options


def _at_least(units: int, scale: int) -> str:
    """A regex that holds of a plain decimal when that is at least `units / scale`."""
    whole, part = divmod(units, scale)
    digits = str(whole)
    decimals = str(scale + part)[1:].rstrip("0")
    tail = r"(\.[0-9]*)?"
    options = [f"[0-9]{{{len(digits) + 1},}}{tail}"]
    for place, digit in enumerate(digits):
        if digit != "9":
            rest = len(digits) - place - 1
            options.append(f"{digits[:place]}[{int(digit) + 1}-9][0-9]{{{rest}}}{tail}")
    for place, digit in enumerate(decimals):
        if digit != "9":
            options.append(rf"{digits}\.{decimals[:place]}[{int(digit) + 1}-9][0-9]*")
    options.append(rf"{digits}\.{decimals}[0-9]*" if decimals else digits + tail)
    return "|".join(options)
