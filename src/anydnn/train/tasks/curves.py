"""A picture of a fit's history, as SVG."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

_WIDTH, _HEIGHT, _MARGIN = 440, 320, 56
_TICKS = 5
_LINES = {
    "loss": ("Loss", "training", "#1f6fb2"),
    "validation_loss": ("Loss", "validation", "#d1610a"),
    "validation_accuracy": ("Accuracy", "validation", "#d1610a"),
}

_Line = tuple[str, str, list[float]]


def as_svg(history: Sequence[Mapping[str, float]]) -> str:
    panels: dict[str, list[_Line]] = {}
    for key, (title, label, colour) in _LINES.items():
        if key in history[0]:
            panels.setdefault(title, []).append((label, colour, [row[key] for row in history]))
    drawn = (
        f'<g transform="translate({place * _WIDTH})">{"".join(_panel(title, lines))}</g>'
        for place, (title, lines) in enumerate(panels.items())
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{len(panels) * _WIDTH}" '
        f'height="{_HEIGHT}" font-family="sans-serif" font-size="12">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(drawn)}</svg>\n'
    )


def _text(x: float, y: float, text: object, anchor: str, colour: str = "black") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{text}</text>'


def _panel(title: str, lines: Sequence[_Line]) -> Iterator[str]:
    numbers, epochs = [number for *_, values in lines for number in values], len(lines[0][2])
    low, span = min(numbers), (max(numbers) - min(numbers)) or 1.0
    right, bottom = _WIDTH - _MARGIN / 2, _HEIGHT - _MARGIN

    def x(epoch: int) -> float:
        return _MARGIN + (right - _MARGIN) * epoch / max(epochs - 1, 1)

    def y(number: float) -> float:
        return bottom - (bottom - _MARGIN) * (number - low) / span

    yield _text(_MARGIN, _MARGIN / 2, f"{title} by epoch", "start")
    for level in (low + span * tick / (_TICKS - 1) for tick in range(_TICKS)):
        yield f'<path d="M{_MARGIN} {y(level):.1f}H{right}" stroke="#ddd"/>'
        yield _text(_MARGIN - 8, y(level) + 4, f"{level:.3g}", "end")
    for epoch in range(0, epochs, 1 + epochs // 11):
        yield _text(x(epoch), bottom + 20, epoch + 1, "middle")
    for place, (label, colour, values) in enumerate(lines):
        points = [(f"{x(epoch):.1f}", f"{y(number):.1f}") for epoch, number in enumerate(values)]
        path = " ".join(map(",".join, points))
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{a}" cy="{b}" r="3" fill="{colour}"/>' for a, b in points)
        yield _text(right - 70 * place, _MARGIN / 2, label, "end", colour)
