"""Draws the outcome of the race."""

from __future__ import annotations

LABELS, BARS, ROW, TOP = 130, 440, 24, 36


def bar_chart(ratios: dict[str, float]) -> str:
    """An SVG image with a bar for each ratio, and a line where the fastest peer stands."""
    unit = BARS / max(*ratios.values(), 1)
    width, bottom = LABELS + BARS + 50, TOP + ROW * len(ratios)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + ROW}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LABELS}" y="20" font-weight="bold">Times as fast as the fastest peer</text>',
    ]
    for row, (name, ratio) in enumerate(ratios.items()):
        top = TOP + ROW * row
        parts += [
            f'<text x="{LABELS - 8}" y="{top + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{ratio * unit:.0f}" height="{ROW - 6}" fill="#6b9bc7"/>',
            f'<text x="{LABELS + max(ratio, 1) * unit + 6:.0f}" y="{top + 14}">{ratio:.1f}</text>',
        ]
    peer = f"{LABELS + unit:.0f}"
    parts += [
        f'<line x1="{peer}" x2="{peer}" y1="{TOP - 4}" y2="{bottom}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{peer}" y="{bottom + 14}" text-anchor="middle">peer</text>',
        "</svg>",
    ]
    return "\n".join(parts) + "\n"
