"""`dspark demo`."""

from dspark_plugin.commands.demo._demo import run_demo
