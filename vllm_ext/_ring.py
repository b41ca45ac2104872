"""Getting each step's rounds to the host without waiting for the device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.worker.gpu.async_utils import stream

from dspark_plugin.runtime.device import HostRing


class OutcomeRing:
    """Pinned slots, one for each step that can be in flight.

    A slot is copied on the stream that carries the step's sampled tokens, just ahead of them. By the time
    vLLM has waited for the tokens the slot has landed, so the plugin waits for nothing.
    """

    def __init__(
        self,
        *,
        slots: int,
        requests: int,
        columns: int,
        device: torch.device,
        main_stream: Any,
        copy_stream: Any,
    ) -> None:
        self._staged = torch.zeros((slots, requests, columns + 1), dtype=torch.float32, device=device)
        self._host = HostRing(slots, (requests, columns + 1), device)
        self._main_stream, self._copy_stream = main_stream, copy_stream
        self._slot = 0

    def send(self, rounds: torch.Tensor, verify_lens: torch.Tensor) -> NDArray[np.float32]:
        """The array is valid from the moment that the step's tokens are, until the ring comes round."""
        self._slot = (self._slot + 1) % len(self._staged)
        staged, (pinned, array) = self._staged[self._slot, : len(verify_lens)], self._host.next(len(verify_lens))
        staged[:, :-1], staged[:, -1] = rounds, verify_lens
        self._copy_stream.wait_stream(self._main_stream)
        with stream(self._copy_stream, self._main_stream):
            pinned.copy_(staged, non_blocking=True)
        return array
