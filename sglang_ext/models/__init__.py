"""Drafters that SGLang lacks: other dialects of config, other heads, reduced vocabularies and Gemma 4."""

from ._checkpoints import description_in, serve_drafter_of
from ._heads import anchor_rows, follow_new_weights
from ._selector import is_dflash2
