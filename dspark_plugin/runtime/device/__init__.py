"""What passes between the controller and the device on each step."""

from ._buffers import CONFIDENCE_EPS, AllocationGuard, Calibrator, HostRing
from ._clock import StepClock, hardware_name
