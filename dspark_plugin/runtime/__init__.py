"""What an engine loads in every process, whatever it serves. So this level imports nothing heavy."""

from ._environment import (
    DRILL,
    cpu_captures_graphs,
    cpu_interprets_all_kernels,
    cpu_selected,
    plugin_enabled,
    select_interpreter,
)
from ._hooks import Hook, hook, hooks_in, install, overrides, print_fit, swapped
from ._releases import ENGINES, explain_mismatches, refuse_dropped, supported
