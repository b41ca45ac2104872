"""Self-contained HTML reports: no script, no link, and every text escaped."""

import importlib.util
import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from dspark_plugin.support.reports._tables import Table, cell


@dataclass(frozen=True)
class Heading:
    heading: str


@dataclass(frozen=True)
class Chart:
    """Lines through points, up from 0. A point with no height leaves a gap."""

    title: str
    across: str
    curves: Mapping[str, Sequence[tuple[float, float | None]]]
    top: float | None = None

    def as_svg(self) -> str:
        if not importlib.util.find_spec("matplotlib"):
            return ""
        from matplotlib import figure, rc_context

        # Names are the user's: a dollar sign starts no formula, and the browser has the glyphs that matplotlib lacks.
        style = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 8}
        with rc_context(style), warnings.catch_warnings(action="ignore"):
            axes = (drawing := figure.Figure(figsize=(4, 3))).subplots(gridspec_kw={"bottom": 0.15})
            lines = [axes.plot(*np.array(own, float).reshape(-1, 2).T, "o-", ms=3)[0] for own in self.curves.values()]
            axes.set(title=self.title, xlabel=self.across, ylim=(0, self.top))
            axes.legend(lines, map(cell, self.curves))
            drawing.savefig(
                svg := io.StringIO(), format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
            )
        return "<svg" + svg.getvalue().partition("<svg")[2]


Part = str | Heading | Chart | Table


def page(title: str, parts: Iterable[Part]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    templates.filters["cell"] = cell
    return templates.get_template("_page.html.jinja").render(title=title, parts=parts)
