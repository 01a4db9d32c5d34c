"""Renders an SVG bar chart of Farro and its best baselines. Each pair of bars has its own scale."""

from typing import NamedTuple
from xml.sax.saxutils import escape

_WIDTH = 840
_BAR_LEFT = 350
_MAX_BAR_WIDTH = 320
_ROW_HEIGHT = 46


class Comparison(NamedTuple):
    """The results of one workload on Farro and on the best baseline: one pair of bars."""

    title: str
    farro_value: float
    baseline_name: str
    baseline_value: float


def render_chart(comparisons: list[Comparison]) -> str:
    height = _ROW_HEIGHT * len(comparisons) + 16
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        f'width="{_WIDTH}" font-family="sans-serif" font-size="13" fill="#24292f">',
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
    ]
    for index, comparison in enumerate(comparisons):
        top, title = 12 + index * _ROW_HEIGHT, escape(comparison.title)
        elements.append(
            f'<text x="{_BAR_LEFT - 12}" y="{top + 21}" text-anchor="end">{title}</text>'
        )
        bars = (
            ("Farro", comparison.farro_value, "#b9770e", top),
            (comparison.baseline_name, comparison.baseline_value, "#8c959f", top + 17),
        )
        max_value = max(comparison.farro_value, comparison.baseline_value)
        for name, value, colour, y in bars:
            width = _MAX_BAR_WIDTH * value / max_value
            label = f"{value:,.0f} {escape(name)}"
            elements += (
                f'<rect x="{_BAR_LEFT}" y="{y}" width="{width:.1f}" height="15" fill="{colour}"/>',
                f'<text x="{_BAR_LEFT + width + 6:.1f}" y="{y + 12}">{label}</text>',
            )
    return "\n".join([*elements, "</svg>\n"])
