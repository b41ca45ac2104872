"""What passes between the controller and the device on each step."""

from dspark_plugin.runtime.device._buffers import CONFIDENCE_EPS, AllocationGuard, Calibrator, HostRing
from dspark_plugin.runtime.device._clock import StepClock, hardware_name
