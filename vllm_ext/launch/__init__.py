"""The launch: its options, mode and sizes. They are read once, and reach each process on vLLM's config."""

from ._options import (
    ANY_LENGTH_ATTENTION,
    EXACT_REJECTION,
    VllmLaunch,
    attach,
    build_stock_config,
    launch_of,
    naming_the_options,
    steps_in_lockstep,
)
