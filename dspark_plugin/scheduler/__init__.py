"""Choosing which drafts to verify. The three functions here are public."""

from dspark_plugin.scheduler._allocation import allocate, early_stop, survival

__all__ = ["allocate", "early_stop", "survival"]
