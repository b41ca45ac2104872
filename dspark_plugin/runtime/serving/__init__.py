"""From a launch's options to a running controller, and the files that it keeps."""

from ._cache import Key, profiles_folder
from ._drill import DRILLS, PLAIN, WHOLE, Drill, DrilledController, choose_drill
from ._graphs import (
    COPY_GRAPH_TOKENS,
    TREE_NODES,
    Shape,
    added_shapes,
    copy_shapes,
    light_pass_sizes,
    light_passes,
    thinned,
    wanted_widths,
    wide_graph_sizes,
)
from ._route import add_route
from ._start import STEPS_WORTH_SAVING, Settings, start_controller
from ._states import block_for_copies, has_room_for_states
from ._steering import Reply, Steering
from ._swapping import DrafterSwap, Weights
from ._writers import PAUSE_SECONDS, BackgroundWriter
