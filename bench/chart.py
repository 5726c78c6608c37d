"""What to pick, as an SVG: each model's speed for one stream, its memory and its accuracy."""

from collections.abc import Iterator
from html import escape
from itertools import groupby
from typing import NamedTuple

from results import shown

NAME_WIDTH, COLUMN_WIDTH, BAR_WIDTH, ROW_HEIGHT, MARGIN = 200, 220, 140, 20, 12
OUR_COLOUR, THEIR_COLOUR, INK = "#4f46e5", "#a8afbd", "#1f2430"
HEADS = ("Tokens/s: more is better", "Memory: less is better", "Mean KL: less is better")


class Choice(NamedTuple):
    name: str
    ours: bool
    bits: int
    speed: float
    resident_mib: float | None
    divergence: float | None
    start_seconds: float


def labels(choice: Choice) -> list[str]:
    """For the three columns. A figure that was not measured has none."""
    resident, divergence = choice.resident_mib, choice.divergence
    return [
        shown("chat", choice.speed),
        "" if resident is None else f"{resident:,.0f} MiB",
        "" if divergence is None else format(divergence, ".2g" if divergence > 1e-4 else ".0e"),
    ]


def draw_chart(panels: dict[str, list[Choice]]) -> str:
    """Bars share a scale within one column of one panel."""
    shapes, top = [], MARGIN
    for title, choices in panels.items():
        shapes.append(_text(MARGIN, top, title, bold=True))
        shapes += [_text(_left(column), top, head, bold=True) for column, head in enumerate(HEADS)]
        top += ROW_HEIGHT
        scales = [max(column) or 1 for column in zip(*map(_lengths, choices), strict=True)]
        for _, rivals in groupby(choices, key=lambda choice: choice.bits):
            top += ROW_HEIGHT // 3
            for choice in rivals:
                shapes += _row(choice, top, scales)
                top += ROW_HEIGHT
        top += ROW_HEIGHT
    width, height = _left(len(HEADS)), top - ROW_HEIGHT + MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}">\n'
        '<rect width="100%" height="100%" rx="8" fill="white"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )


def _lengths(choice: Choice) -> list[float]:
    return [choice.speed, choice.resident_mib or 0, choice.divergence or 0]


def _row(choice: Choice, top: int, scales: list[float]) -> Iterator[str]:
    yield _text(MARGIN, top, choice.name, bold=choice.ours)
    colour = OUR_COLOUR if choice.ours else THEIR_COLOUR
    for column, (value, label) in enumerate(zip(_lengths(choice), labels(choice), strict=True)):
        if label:
            left, length = _left(column), max(1, round(BAR_WIDTH * value / scales[column]))
            yield f'<rect x="{left}" y="{top + 2}" width="{length}" height="15" fill="{colour}"/>'
            yield _text(left + length + 6, top, label, bold=choice.ours)


def _left(column: int) -> int:
    return NAME_WIDTH + column * COLUMN_WIDTH


def _text(left: int, top: int, text: str, bold: bool) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{left}" y="{top + 14}"{weight}>{escape(text)}</text>'
