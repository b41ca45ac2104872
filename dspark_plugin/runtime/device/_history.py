"""Each request's text on the device, for an engine that does not keep it there."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dspark_plugin.runtime.device import kernels
from dspark_plugin.runtime.device._buffers import copy_to_device
from dspark_plugin.runtime.device._lookups import Texts


class History:
    """A row for each of the engine's request slots. The host writes it once, and the device adds each round."""

    def __init__(self, rows: int, context_length: int, max_draft_length: int, device: torch.device) -> None:
        # With overlap, a request runs on past its end, and the host's length of it is a round behind.
        self._lag = 2 * (max_draft_length + 1)
        self._tokens = torch.zeros(rows, context_length + 2 * self._lag, dtype=torch.int32, device=device)

    def admit(self, row: int, text: Sequence[int]) -> None:
        """The row is wiped first, so whatever is not yet written in it is no one's text."""
        own = self._tokens[row].zero_()[: len(text)]
        copy_to_device(own, np.array(text[: len(own)], np.int32))

    def write(self, rows: Tensor, cached_lengths: Tensor, tokens: Tensor, *, after_anchor: bool) -> None:
        """Write [requests, any] tokens from the anchor's place on, or from the next.

        Those that were not accepted then lie past the text's end, where the next round writes over them.
        """
        kernels.for_device(rows.device).write_tokens(self._tokens, rows, cached_lengths, int(after_anchor), tokens)

    def texts(self, rows: Tensor, cached_lengths: Tensor, longest_on_host: int) -> Texts:
        """`cached_lengths` are by request, and leave out the anchors."""
        return Texts(self._tokens, rows, cached_lengths, False, 1, longest_on_host + self._lag)
