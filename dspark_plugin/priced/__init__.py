"""The priced clock: a real engine on a CPU, whose time is what a stated GPU would take. This level needs no torch."""

from ._link import Link, Order, Orders, Report
from ._machines import MACHINES, Layers, Machine
from ._shapes import with_target
from ._timeline import Timeline
