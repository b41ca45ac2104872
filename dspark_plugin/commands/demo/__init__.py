"""`dspark demo`."""

from ._demo import run_demo
