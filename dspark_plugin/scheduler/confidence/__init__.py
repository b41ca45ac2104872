"""Calibration of the confidence head. Private."""
