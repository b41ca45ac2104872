"""Getting each step's rounds to the host without waiting for the device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.worker.gpu.async_utils import stream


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
        block_size: int,
        device: torch.device,
        main_stream: Any,
        copy_stream: Any,
    ) -> None:
        shape = (slots, requests, block_size + 1)
        self._staged = torch.zeros(shape, dtype=torch.float32, device=device)
        self._host = torch.zeros(shape, dtype=torch.float32, device="cpu", pin_memory=device.type != "cpu")
        self._host_array = self._host.numpy()
        self._main_stream, self._copy_stream = main_stream, copy_stream
        self._slot = 0

    def send(self, confidences: torch.Tensor, verify_lens: torch.Tensor) -> NDArray[np.float32]:
        """The array is valid from the moment that the step's tokens are, until the ring comes round."""
        self._slot = (self._slot + 1) % len(self._staged)
        where = self._slot, slice(len(verify_lens))
        staged = self._staged[where]
        staged[:, :-1], staged[:, -1] = confidences, verify_lens
        self._copy_stream.wait_stream(self._main_stream)
        with stream(self._copy_stream, self._main_stream):
            self._host[where].copy_(staged, non_blocking=True)
        return self._host_array[where]
