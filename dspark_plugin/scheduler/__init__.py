"""Choosing which drafts to verify. The functions here are public."""

from dspark_plugin.scheduler._allocation import allocate, early_stop, survival, threshold

__all__ = ["allocate", "early_stop", "survival", "threshold"]
