"""The launch matrix: each engine's own resolution of a launch, on GPUs whose capabilities are only declared.

What it finds is kept in tests/data/launch-matrix, from which scripts/modes.py writes the manual's table. After a change
that is meant, run the tests with UPDATE_LAUNCH_MATRIX=1, and then that script.
"""

import json
import os
from typing import NamedTuple

from tests.support import ROOT


class Device(NamedTuple):
    name: str
    """As its driver gives it."""
    capability: tuple[int, int]
    gibibytes: int


DEVICES = {
    "A100": Device("NVIDIA A100-SXM4-80GB", (8, 0), 80),
    "RTX 4090": Device("NVIDIA GeForce RTX 4090", (8, 9), 24),
    "H100": Device("NVIDIA H100 80GB HBM3", (9, 0), 80),
    "B200": Device("NVIDIA B200", (10, 0), 179),
    "RTX 5090": Device("NVIDIA GeForce RTX 5090", (12, 0), 32),
}
SET_UPS = (
    "default flags",
    "LoRA",
    "tensor parallelism",
    "pipeline parallelism",
    "data parallelism",
    "routed experts",
    "MLA target",
    "small graph limit",
    "FP8 weights",
    "4-bit weights",
    "FP8 KV cache",
    "drafter window",
)
"""Each engine's tests say what flags and models these stand for, and may add more."""

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FOUR_BITS = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}


class Cell(NamedTuple):
    """One launch. What it did not get far enough to know is None."""

    stage: str
    """The last one that it passed."""
    back_end: str | None = None
    mode: str | None = None
    """`ragged`, `one length` or `whole blocks`."""
    graphs: int | None = None
    """Of the target's decode steps."""


def check_row(engine, set_up, cells):
    """`cells` maps each device to the launch without the plugin and the launch with it."""
    for device, (stock, ours) in cells.items():
        assert (ours.stage, ours.back_end) == (stock.stage, stock.back_end), device
    row = {device: ours._asdict() | {"stock_graphs": stock.graphs} for device, (stock, ours) in cells.items()}
    assert list(row) == list(DEVICES)
    path = ROOT / f"tests/data/launch-matrix/{engine}.json"
    kept = json.loads(path.read_text()) if path.exists() else {}
    if os.environ.get("UPDATE_LAUNCH_MATRIX"):
        kept[set_up] = row
        rows = (
            f"  {json.dumps(name)}: {{\n"
            + ",\n".join(f"    {json.dumps(device)}: {json.dumps(cell)}" for device, cell in each.items())
            + "\n  }"
            for name, each in kept.items()
        )
        path.parent.mkdir(exist_ok=True)
        path.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    assert row == kept[set_up]
