"""The sizes that the kernels and their twins share."""

LONGEST_MATCH = 16
"""A longer match counts as this long, since it is hardly more likely to go on."""
REMEMBERED_MATCH = 8
"""The place of a match this long is remembered, and is searched in every step. An edit often resumes near it."""
PAGE_TOKENS = 1024
"""The part of a text that one program of the search reads."""
POSITION_BITS = 32
"""A match is ranked by one integer, with its length above these bits and the position of its end in them."""
STOP_TOKENS = 16
"""The most of a request's stop tokens that end a proposal."""
CONFIDENCE_EPS = 1e-6
"""Where an engine hands over probabilities, they are kept this far from 0 and 1, so that their logits are finite."""
