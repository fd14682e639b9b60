"""The loader suite's rates as a bar chart."""

from html import escape

ROW, LABELS, BARS = 22, 190, 470
OURS, THEIRS = "#2f6fb7", "#a9b0bb"


def draw(results, unit):
    """An SVG of every figure in this unit: ours in blue, baselines in grey."""
    results = [result for result in results if result.unit == unit]
    bars = {result.baseline_name: (result.baseline.median, THEIRS) for result in results if result.baseline}
    bars |= {result.name: (result.ours.median, OURS) for result in results}
    longest, height = max(rate for rate, _ in bars.values()), ROW * (len(bars) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" font-family="sans-serif"',
        'font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{LABELS}" y="18">{escape(unit)}: maskloom in blue, baselines in grey</text>',
    ]
    for row, (name, (rate, colour)) in enumerate(sorted(bars.items(), key=lambda bar: -bar[1][0])):
        top, width = ROW * (row + 1.4), BARS * rate / longest
        parts += [
            f'<text x="{LABELS - 8}" y="{top + 13:.0f}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABELS}" y="{top:.0f}" width="{width:.1f}" height="17" fill="{colour}"/>',
            f'<text x="{LABELS + width + 6:.0f}" y="{top + 13:.0f}">{rate:.3g}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
