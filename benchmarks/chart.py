"""Draws docs/speed.svg from the table of pipelines in docs/performance.md: `python benchmarks/chart.py`."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
ROW = re.compile(r"^\| `(\w+)` \|[^|]+\|[^|]+\| ([^|]+) \|.*\*\*([\d.]+)\*\*", re.MULTILINE)
WIDTH, LEFT, TOP, LINE = 640, 100, 36, 26


def chart(rows):
    unit = (WIDTH - LEFT - 110) / max(ratio for _, _, ratio in rows)
    bottom = TOP + LINE * len(rows)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 26}" font-size="13" '
    yield 'font-family="sans-serif"><rect width="100%" height="100%" fill="white"/>'
    yield f'<text x="{LEFT}" y="20" font-weight="bold">Feedline\'s rate over the fastest peer\'s</text>'
    for number, (name, peer, ratio) in enumerate(rows):
        y = TOP + LINE * number
        yield f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{name}</text>'
        yield f'<rect x="{LEFT}" y="{y}" width="{ratio * unit:.0f}" height="18" fill="#4b8bbe"/>'
        yield f'<text x="{LEFT + max(ratio, 1) * unit + 6:.0f}" y="{y + 14}">{ratio:.2f}x {peer}</text>'
    yield f'<path d="M{LEFT + unit:.0f} {TOP - 4}V{bottom}" stroke="black" stroke-dasharray="3"/>'
    yield f'<text x="{LEFT + unit:.0f}" y="{bottom + 16}" text-anchor="middle">fastest peer</text></svg>'


if __name__ == "__main__":
    found = ROW.findall((DOCS / "performance.md").read_text())
    rows = [(name, peer, float(ratio)) for name, peer, ratio in found]
    (DOCS / "speed.svg").write_text("\n".join(chart(rows)) + "\n")
