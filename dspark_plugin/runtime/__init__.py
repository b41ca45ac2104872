"""What an engine loads in every process, whatever it serves. So this level imports nothing heavy."""

from dspark_plugin.runtime._environment import (
    DRILL,
    cpu_captures_graphs,
    cpu_interprets_all_kernels,
    cpu_selected,
    plugin_enabled,
    select_interpreter,
)
from dspark_plugin.runtime._hooks import Hook, install, print_fit, swapped
from dspark_plugin.runtime._releases import ENGINES, explain_mismatches, refuse_dropped, supported
