"""What the two engines' priced programs share. Each is run as `python -m MODULE MACHINE SOCKET ENGINE_FLAGS...`."""

import socket
import sys
import time

import torch
from prometheus_client import generate_latest

from dspark_plugin.priced._link import Link
from dspark_plugin.priced._machines import MACHINES
from dspark_plugin.priced.metering._meter import Meter
from dspark_plugin.runtime import starting
from dspark_plugin.runtime.serving import BackgroundWriter


def priced_program() -> tuple[Meter, list[str]]:
    """Put this process on the machine's clock. Returns its meter, and the engine's flags."""
    meter = Meter(MACHINES[sys.argv[1]])
    time.perf_counter = time.monotonic = meter.timeline.now
    time.monotonic_ns = lambda: round(meter.timeline.now() * 1e9)
    # A writer's thread ends after a real pause, so the steps that start a new one would differ from run to run.
    BackgroundWriter.__call__ = meter.unwatched()(BackgroundWriter.__call__)  # type: ignore[method-assign]
    torch.cpu.Event = meter.timeline.event_class()  # type: ignore[misc, assignment]
    torch.cpu.synchronize = meter.timeline.synchronize  # type: ignore[assignment]
    starting.time_steps = meter.without_arithmetic()(starting.time_steps)
    return meter, sys.argv[3:]


def link_to_users(meter: Meter) -> Link:
    meter.timeline.synchronize()
    pipe = socket.socket(fileno=int(sys.argv[2])).makefile("rwb")
    return Link(pipe, meter.timeline.now, lambda: generate_latest().decode())  # type: ignore[arg-type]
