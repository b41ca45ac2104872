"""Drafts that are copied from a request's own text. It needs torch."""

from ._matching import LONGEST_MATCH, before_a_stop, find_copies
