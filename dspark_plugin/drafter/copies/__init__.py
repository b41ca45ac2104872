"""Drafts that are copied from a request's own text. It needs torch."""

from ._matching import LONGEST_MATCH, find_copies
