"""A bar chart of speed-ups, on a logarithmic scale, as SVG text."""

from math import log10

COLOURS = ("#4269d0", "#efb118", "#3ca951")
LEFT, TOP, DECADE, BAR, GAP = 100, 70, 250, 11, 12


def draw(ratios):
    """`ratios` maps each database to the speed-up of each workload."""
    workloads = list(next(iter(ratios.values())))
    band = BAR * len(ratios) + GAP
    bottom = TOP + band * len(workloads)
    parts = [_text(12, 24, "Times faster than LangGraph's best configuration", size=15)]
    for mark in (1, 2, 5, 10, 20, 50, 100):
        x = LEFT + DECADE * log10(mark)
        parts.append(f'<path d="M{x:.0f} {TOP - 6}V{bottom - 6}" stroke="#d8dbe0"/>')
        parts.append(_text(x, bottom + 10, f"{mark}x", "middle"))
    for row, workload in enumerate(workloads):
        parts.append(_text(LEFT - 8, TOP + band * row + band / 2 - 2, workload, "end"))
    for column, (name, speedups) in enumerate(ratios.items()):
        parts.append(_bar(LEFT + 100 * column, 38, BAR, COLOURS[column]))
        parts.append(_text(LEFT + 100 * column + 16, 48, name))
        for row, ratio in enumerate(speedups.values()):
            y, width = TOP + band * row + BAR * column, DECADE * log10(max(ratio, 1))
            parts.append(_bar(LEFT, y, width, COLOURS[column]))
            parts.append(_text(LEFT + width + 4, y + 9, f"{ratio:.1f}", size=10))
    size = f'width="{LEFT + 2.3 * DECADE:.0f}" height="{bottom + 24}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" fill="#1c2024">\n'
        f'<rect {size} fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _bar(x, y, width, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR - 1}" fill="{colour}"/>'


def _text(x, y, text, anchor="start", size=12):
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{text}</text>'
