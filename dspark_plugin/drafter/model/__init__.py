"""The drafter's layers and heads."""

from ._heads import sequential_head
from ._layers import KeysValues
from ._loading import as_if_unpacked, check_first_load, check_tensors, empty_drafter, in_own_terms, load_drafter
from ._model import Drafter, taps_in
from ._padding import W2, kept_tokens, padded_heads
from ._swapping import SwappableWeights
