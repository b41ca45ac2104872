"""The workers' processes, which carry out the plans on the device."""

from ._swapping import allow_swaps, swap_weights
