"""A worker that leaves out the check at start, which takes minutes in Triton's interpreter."""

from dspark_plugin.runtime import starting
from dspark_plugin.runtime.monitoring import StartCheck


class Unchecked:
    """vLLM wants a class to mix into its worker."""


starting.check_steps = lambda *_: StartCheck(not_run="a test has left it out")
