#!/usr/bin/env python3
"""Write the manual's tables of modes from the launch matrix, which the engines' tests keep in tests/data."""

import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/modes.md"


def cell(found: dict[str, Any]) -> str:
    if found["mode"] is None:
        return "Refused, by stock too"
    if not found["stock_graphs"]:
        return f"{found['mode'].capitalize()}, no graphs"
    return f"{found['mode'].capitalize()}, {found['graphs']} ({found['stock_graphs']})"


def table(engine: str) -> str:
    matrix = json.loads((ROOT / f"tests/data/launch-matrix/{engine}.json").read_text())
    usual = matrix["default flags"]
    rows = [["Set-up", *usual], ["---"] * (1 + len(usual))]
    rows.append(["Its usual attention back end", *(f"`{found['back_end']}`" for found in usual.values())])
    rows += [
        [f"`{name}`" if "_" in name else name[0].upper() + name[1:], *map(cell, row.values())]
        for name, row in matrix.items()
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page() -> str:
    between_marks = re.compile(r"(<!-- launch matrix: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return between_marks.sub(lambda found: found[1] + table(found[2]) + found[3], PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
