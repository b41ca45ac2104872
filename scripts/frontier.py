#!/usr/bin/env python3
"""Draw the README's picture from what `benchmarks.never_slower --out` wrote, one panel for each file."""

import argparse
import io
import json
from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.figure import Figure

from dspark_plugin.runtime import ENGINES
from dspark_plugin.support import write_bytes

_STYLES = {
    "plain": ("plain decoding", "#000000"),
    "stock": ("stock DSpark", "#d55e00"),
    "plugin": ("with the plugin", "#0072b2"),
}
_OTHER = "stock, other settings", "#bbbbbb"


def draw(axes: Any, loads: list[dict[str, Any]]) -> None:
    rows = [row for load in loads if load["load"] == "mixed" for row in load["rows"]]
    rows = [row for row in rows if row["arm"] in _STYLES or row["arm"].startswith("stock")]
    for arm in sorted({row["arm"] for row in rows}, key=lambda arm: (arm in _STYLES, arm == "plugin", arm)):
        own, (label, colour) = [row for row in rows if row["arm"] == arm], _STYLES.get(arm, _OTHER)
        points = [(row["user_tokens_per_s"], row["tokens_per_s"]["value"]) for row in own]
        shown = label in axes.get_legend_handles_labels()[1]
        axes.plot(*zip(*points, strict=True), "o-", color=colour, markersize=4, label=None if shown else label)
        for row, point in zip(own, points, strict=True) if arm == "plugin" else ():
            axes.annotate(row["concurrency"], point, xytext=(5, 4), textcoords="offset points", color=colour)
    title = f"{ENGINES[loads[0]['engine']]}, measured on a {loads[0]['device']}"
    axes.set(title=title, xlabel="tokens a second for each user", xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path, metavar="LOADS.jsonl")
    parser.add_argument("--out", type=Path, required=True, metavar="PICTURE.svg")
    args = parser.parse_args()
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dspark", "font.size": 9})
    figure = Figure(figsize=(4.4 * len(args.reports), 3.3), layout="constrained")
    panels = figure.subplots(1, len(args.reports), squeeze=False)[0]
    for axes, path in zip(panels, args.reports, strict=True):
        draw(axes, list(map(json.loads, path.read_text().splitlines())))
    panels[0].set(ylabel="tokens a second in all")
    panels[0].legend(frameon=False, loc="upper right")
    figure.savefig(picture := io.BytesIO(), format=args.out.suffix[1:], metadata={"Date": None, "Creator": None})
    write_bytes(args.out, picture.getvalue())


if __name__ == "__main__":
    main()
