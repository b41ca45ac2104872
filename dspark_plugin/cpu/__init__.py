"""Torch kernels that the CPU back ends share. Private."""
