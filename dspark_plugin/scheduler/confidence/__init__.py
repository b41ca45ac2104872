"""Calibration of the confidence head."""

from ._calibration import Calibration, load_calibration, read_calibration, save_calibration
from ._live import LiveCalibration
from ._trace import Kind, Trace, block_size_in, header, load_trace, load_traffic, plain_line
