"""The two environment variables."""

import os

_NO = ("0", "off", "false", "no")


def _read(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def plugin_enabled() -> bool:
    return _read("DSPARK_PLUGIN") not in _NO


def cpu_selected() -> bool:
    return _read("DSPARK_CPU") not in ("", *_NO)


def cpu_interprets_all_kernels() -> bool:
    """Whether the CPU back end runs the engine's own kernels, slowly, in place of their torch twins."""
    return _read("DSPARK_CPU") == "interpret"
