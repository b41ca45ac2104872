"""Calibration of the confidence head."""

from ._calibration import COPY_SIZE, Calibration, load_calibration, read_calibration, save_calibration
from ._live import LiveCalibration
from ._lookups import COPY, DRAFTER, choose_sources, join_sources, lookup_logits
from ._nodes import (
    ACCEPTED,
    COPY_LOGIT,
    DRAFT_LOGIT,
    MOST_NODES,
    NODE_NOTES,
    ORIGIN,
    PARENT,
    SURVIVAL,
    NodeCalibration,
    Origin,
)
from ._trace import (
    CopyLabel,
    Kind,
    Recording,
    Trace,
    TreeLabel,
    block_size_in,
    copy_line,
    header,
    load_recording,
    load_trace,
    plain_line,
)
