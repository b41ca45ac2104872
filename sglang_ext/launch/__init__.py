"""The launch: its arguments, its mode, and the graphs and memory that the mode takes."""

from ._arguments import MODE_VARIABLE, SglangLaunch, launch_of, resolve_with_launch
from ._memory import NoRoom
from ._modes import obstacle, uses_graphs
from ._sizes import needs_spare, request_sizes, spare_rows, tree_request_sizes, wide_requests
