"""Self-contained reports: no script, no link, and every text escaped."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import cycle

from dspark_plugin.support.reports._tables import cell

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#999999", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LEFT, _RIGHT, _TOP, _BOTTOM = 40, 310, 10, 180  # the plot's edges
_STYLE = """body{font:15px system-ui,sans-serif;margin:2em;color:#222;background:#fff}
table{border-collapse:collapse;margin:1em 0}td,th{padding:.2em .7em;text-align:right;border-bottom:1px solid #ddd}
td:first-child,th:first-child{text-align:left}svg{font-size:11px}
figure{display:inline-block;width:330px;margin:.5em;vertical-align:top;overflow-wrap:anywhere}"""


def opening(title: str) -> str:
    return f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'


def page(title: str, parts: Iterable[str]) -> str:
    head = f"{opening(title)}<style>{_STYLE}</style>"
    return "\n".join([head, f"<h1>{escape(title)}</h1>", *parts, "</html>\n"])


def heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first row is the header."""
    tags = ["th"] + ["td"] * (len(rows) - 1)
    lines = (
        "".join(f"<{tag}>{escape(cell(value))}</{tag}>" for value in row) for tag, row in zip(tags, rows, strict=True)
    )
    return "<table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def chart(
    title: str, across: str, curves: Mapping[str, Sequence[tuple[float, float | None]]], top: float | None = None
) -> str:
    """Lines through points, up from 0. A point with no height is left out."""
    known = {name: [(x, y) for x, y in points if y is not None] for name, points in curves.items()}
    xs, ys = zip(*([point for points in known.values() for point in points] or [(0, 0)]), strict=True)
    left, span, top = min(xs), (max(xs) - min(xs)) or 1, top or max(ys) or 1

    def place(x: float, y: float) -> tuple[float, float]:
        return round(_LEFT + (x - left) / span * (_RIGHT - _LEFT), 1), round(_BOTTOM - y / top * (_BOTTOM - _TOP), 1)

    shapes, legend = [f'<text x="175" y="210" text-anchor="middle">{escape(across)}</text>'], []
    for height in (top * quarter / 4 for quarter in range(5)):
        y = place(left, height)[1]
        shapes.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#ddd"/><text x="2" y="{y + 4}">{height:.3g}</text>')
    for tick in set(xs) if len(set(xs)) <= 10 else (left + span * fifth / 5 for fifth in range(6)):
        shapes.append(f'<text x="{place(tick, 0)[0]}" y="195" text-anchor="middle">{tick:.3g}</text>')
    for (name, points), colour in zip(known.items(), cycle(_COLOURS)):
        placed = [place(*point) for point in points]
        shapes.append(f'<polyline points="{" ".join(f"{x},{y}" for x, y in placed)}" fill="none" stroke="{colour}"/>')
        shapes += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in placed]
        legend.append(f'<span style="color:{colour}">&#9679;&nbsp;{escape(name)}</span>')
    picture = f'<svg viewBox="0 0 330 216" role="img" aria-label="{escape(title)}">{"".join(shapes)}</svg>'
    return f"<figure><b>{escape(title)}</b>{picture}<figcaption>{' '.join(legend)}</figcaption></figure>"
