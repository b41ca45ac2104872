"""The drafter's layers and heads."""

from dspark_plugin.drafter.model._heads import sequential_head
from dspark_plugin.drafter.model._layers import KeysValues
from dspark_plugin.drafter.model._loading import check_first_load, check_tensors, empty_drafter, load_drafter
from dspark_plugin.drafter.model._model import Drafter
from dspark_plugin.drafter.model._padding import W2, kept_tokens, padded_heads
