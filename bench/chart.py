"""The comparison as an SVG: a panel of bars for each workload, in which longer is faster."""

from html import escape
from typing import NamedTuple

NAME_WIDTH, PANEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 150, 180, 110, 26
OURS, THEIRS, INK = "#4f46e5", "#a8afbd", "#1f2430"


class Bar(NamedTuple):
    name: str
    speed: float
    label: str


def draw_chart(panels: dict[str, list[Bar]]) -> str:
    """Each panel has the same names in the same order, with Inkstream first."""
    names = [bar.name for bar in next(iter(panels.values()))]
    shapes = [_text(12, row + 1, name, bold=row == 0) for row, name in enumerate(names)]
    for column, (workload, bars) in enumerate(panels.items()):
        left, fastest = NAME_WIDTH + column * PANEL_WIDTH, max(bar.speed for bar in bars)
        unit = "first token" if workload == "long" else "tokens/s"
        shapes.append(_text(left, 0, f"{workload}: {unit}", bold=True))
        for row, bar in enumerate(bars, start=1):
            length = round(BAR_WIDTH * bar.speed / fastest)
            shapes.append(
                f'<rect x="{left}" y="{row * ROW_HEIGHT + 10}" width="{length}" height="18" '
                f'rx="3" fill="{OURS if row == 1 else THEIRS}"/>'
            )
            shapes.append(_text(left + length + 6, row, bar.label, bold=row == 1))
    width, height = NAME_WIDTH + len(panels) * PANEL_WIDTH, (len(names) + 1) * ROW_HEIGHT + 16
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}">\n'
        '<rect width="100%" height="100%" rx="8" fill="white"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )


def _text(left: int, row: int, text: str, bold: bool) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{left}" y="{row * ROW_HEIGHT + 23}"{weight}>{escape(text)}</text>'
