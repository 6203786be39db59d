"""A chart of ratios, as SVG."""

from html import escape

_COLOURS = ("#1f5fa8", "#7fb2e5", "#e08a1e", "#3d8f5a", "#8e5fa8", "#b8483e", "#6b6b6b", "#c9b037")
_WIDTH, _LEFT, _TOP, _BAR, _GAP = 640, 100, 64, 16, 12


def bar_chart(title: str, series: dict[str, dict[str, float]]) -> str:
    """A group of bars for each name in a series, and a line at 1."""
    groups = list(dict.fromkeys(name for own in series.values() for name in own))
    scale = (_WIDTH - _LEFT - 60) / max(1, *(value for own in series.values() for value in own.values()))
    pitch = len(series) * _BAR + _GAP
    height = _TOP + len(groups) * pitch + 16
    parts = [f'<rect width="{_WIDTH}" height="{height}" fill="white"/>', _text(10, 22, title, 'font-weight="bold"')]
    parts += [_text(10, _TOP + at * pitch + pitch / 2, group) for at, group in enumerate(groups)]
    for number, (name, values) in enumerate(series.items()):
        parts += [_bar(10 + 160 * number, 36, 14, number), _text(30 + 160 * number, 48, name)]
        for group, value in values.items():
            top, length = _TOP + groups.index(group) * pitch + number * _BAR, value * scale
            parts += [_bar(_LEFT, top, length, number), _text(_LEFT + length + 6, top + 12, f"{value:.2f}")]
    parts.append(f'<path d="M{_LEFT + scale:.0f} {_TOP - 6}V{height - 22}" stroke="black" stroke-dasharray="3"/>')
    parts.append(_text(_LEFT + scale, height - 8, "1", 'text-anchor="middle"'))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" font-family="sans-serif"'
    return "\n".join([f'{head} font-size="13">', *parts, "</svg>\n"])


def _bar(left: float, top: float, length: float, number: int) -> str:
    return f'<rect x="{left}" y="{top}" width="{length:.0f}" height="{_BAR - 2}" fill="{_COLOURS[number]}"/>'


def _text(left: float, baseline: float, words: str, style: str = "") -> str:
    return f'<text x="{left:.0f}" y="{baseline:.0f}" {style}>{escape(words)}</text>'
