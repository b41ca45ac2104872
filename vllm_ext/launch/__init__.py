"""The launch: its options, mode and sizes. They are read once, and reach each process on vLLM's config."""

from ._methods import is_ours
from ._options import (
    EXACT_REJECTION,
    VllmLaunch,
    attach,
    build_stock_config,
    launch_of,
    may_share_a_length,
    naming_the_options,
    steps_in_lockstep,
)
from ._targets import ANY_LENGTH_ATTENTION
