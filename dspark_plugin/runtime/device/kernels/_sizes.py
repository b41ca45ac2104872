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
BEAM = 8
"""In each slot, the drafter is asked what follows so many of the likeliest paths."""
CHILDREN = 7
"""It names so many tokens for each. A node has one more place among its children, for a copy's token."""
VOCAB_PARTS = 32
"""The programs that share one row of logits."""
LOGIT_LIMIT = 12.0
"""The drafter's logit of a node is kept within this, since it may be sure of a token."""
MOST_TREES = 64
"""The most requests whose trees are laid out for one step."""
