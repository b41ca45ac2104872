"""The environment variables."""

import os

DRILL = "_DSPARK_DRILL"
"""Private: a file in which `dspark doctor --serve` tells this server what kind of step to take."""
_NO = ("0", "off", "false", "no")


def _read(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def plugin_enabled() -> bool:
    return _read("DSPARK_PLUGIN") not in _NO


def cpu_selected() -> bool:
    return _read("DSPARK_CPU") not in ("", *_NO)


def cpu_captures_graphs() -> bool:
    """Whether the CPU back end has the engine capture and replay graphs, on a stand-in for CUDA's."""
    return _read("DSPARK_CPU") == "graphs"


def cpu_interprets_all_kernels() -> bool:
    """Whether the CPU back end runs the engine's own kernels, slowly, in place of their torch versions."""
    return _read("DSPARK_CPU") == "interpret"


def select_interpreter() -> None:
    """Have Triton interpret its kernels. Call before the engine defines them."""
    os.environ["TRITON_INTERPRET"] = "1"
