"""Calibration of the confidence head. Private."""

from dspark_plugin.scheduler.confidence._calibration import (
    Calibration,
    load_calibration,
    read_calibration,
    save_calibration,
)
from dspark_plugin.scheduler.confidence._live import LiveCalibration
from dspark_plugin.scheduler.confidence._trace import (
    Kind,
    Trace,
    block_size_in,
    header,
    load_trace,
    load_traffic,
    plain_line,
)
