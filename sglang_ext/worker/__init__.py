"""In SGLang's worker, which shares the scheduler's process: it turns a plan into SGLang's tensors and calls."""

from ._components import BlockSide, extend_components, hand_to_components
from ._drafting import can_leave_requests_out
from ._layout import step_limits
from ._light import LightPasses, can_search
from ._seeds import draw_each_slot, drop_seeds
from ._side import Step, WorkerSide
from ._trees import tree_sizes
from ._widths import Swaps, Width, Widths, all_swapped, build_width, capture_kept_open
