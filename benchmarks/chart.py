"""Draw each result against its target."""

import math
from collections.abc import Sequence
from html import escape

from benchmarks.measure import Result

LABELS, WIDTH, ROW = 330, 800, 24
LOWEST, HIGHEST = 1 / 128, 128
GREEN, RED = "#2a9d6f", "#d1495b"


def draw(results: Sequence[Result]) -> str:
    def x(ratio: float) -> float:
        share = math.log(min(max(ratio, LOWEST), HIGHEST) / LOWEST, HIGHEST / LOWEST)
        return round(LABELS + share * (WIDTH - LABELS - 40), 1)

    height = ROW * (len(results) + 2)
    parts = [f'<rect width="{WIDTH}" height="{height}" fill="white"/>']
    for tick in 0.01, 0.1, 1, 10, 100:
        parts.append(f'<path d="M{x(tick)} {ROW}V{height - ROW}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(tick)}" y="16" text-anchor="middle">{tick:g}</text>')
    for number, result in enumerate(results, 1):
        y, (left, right) = ROW * number, sorted((x(1), x(result.ratio)))
        target, colour = x(result.target or 1), GREEN if result.is_met else RED
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 16}" text-anchor="end">{escape(result.work)}</text>',
            f'<path d="M{left} {y + 12}H{right}" stroke="{colour}" stroke-width="14"/>',
            f'<path d="M{target} {y + 2}v20" stroke="black" stroke-width="2"/>',
            f'<text x="{max(right, target) + 6}" y="{y + 16}">{result.ratio:.3g}</text>',
        ]
    legend = "Ratio to the baseline: left is better, and the black mark is the target"
    parts.append(f'<text x="{LABELS}" y="{height - 6}" fill="#666">{legend}</text>')
    size = f'width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
