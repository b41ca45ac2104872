"""Holding the list of each engine's own drafters to its registry."""

import re

from dspark_plugin.drafter import dialect_of
from dspark_plugin.drafter._families import ENGINE_FAMILIES


def check_families(engine, architectures):
    """Returns those that are left to the engine."""
    drafters = {
        name
        for name in architectures
        if re.search("DSpark|DFlash|^MuseGlimmerAssistant", name) and not name.startswith("Plugin")
    }
    left = {name for name in drafters if not dialect_of({"architectures": [name]})}
    assert left == ENGINE_FAMILIES[engine]
    assert len(drafters - left) >= 3
    return sorted(left)
