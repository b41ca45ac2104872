"""The engines' releases that the plugin works with."""

import re
from importlib.metadata import version

from dspark_plugin.support import InputError

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
SUPPORTED = {"vllm": ((0, 35), (0, 36)), "sglang": ((1, 0),)}
"""Oldest first. The extras in pyproject.toml state the same."""


def supported(engine: str) -> str:
    return " and ".join(f"{major}.{minor}" for major, minor in SUPPORTED[engine])


def refuse_dropped(engine: str) -> None:
    """Stop a DSpark launch on a release that is too old. Any other is judged by whether the hooks fit it."""
    installed, releases = version(engine), SUPPORTED[engine]
    # A build from a checkout without tags has a version such as 0.1.dev1, which says nothing of its age.
    if ".dev" in installed and installed.startswith(("0.0.", "0.1.")):
        return
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < releases[0]:
        (major, minor), (last_major, last_minor), name = releases[0], releases[-1], ENGINES[engine]
        raise InputError(
            f"dspark-plugin works with {name} {supported(engine)}, and this is {name} {installed}. Upgrade it with "
            f'pip install "{engine}>={major}.{minor},<{last_major}.{last_minor + 1}", or set DSPARK_PLUGIN=off '
            "to run it without the plugin"
        )


def explain_mismatches(engine: str, mismatches: list[str]) -> str:
    name = ENGINES[engine]
    return (
        f"dspark-plugin works with {name} {supported(engine)}, and does not fit this {name} {version(engine)}: "
        f"{'; '.join(mismatches[:3])}."
    )
