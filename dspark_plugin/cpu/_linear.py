"""Linear layers with weights packed for oneDNN.

On some CPUs `F.linear` takes twice as long for two rows as for one, which alone would make verifying a
draft a loss. Packed weights take about the same time for both. But on others `F.linear` is the faster for one row, and
plain decoding must not be slowed, or every speed-up over it would be flattered.
"""

import torch
import torch.nn.functional as F

_LARGE = 2**17  # numbers in a weight; below this, the time of a call is its overhead


class PackedLinear:
    """x @ weight.T + bias. It computes in float32, the one type that is fast on every CPU."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._source = weight
        weight = weight.detach().float().contiguous()
        packs = torch.backends.mkldnn.is_available() and weight.numel() > 0
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight) if packs else None
        self._plain = weight if not packs or (weight.numel() >= _LARGE and _one_row_is_faster_plain()) else None

    def refill(self) -> None:
        """After the weight has changed. The copies are written in place, since graphs hold them."""
        fresh = PackedLinear(self._source)
        for own, new in ((self._packed, fresh._packed), (self._plain, fresh._plain)):
            if own is not None and new is not None:
                own.copy_(new)

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if x.dtype != torch.float32:
            return self(x.float(), None if bias is None else bias.float()).to(x.dtype)
        if self._plain is not None and (self._packed is None or x.numel() == x.shape[-1]):
            return F.linear(x, self._plain, bias)
        return _packed_linear(x, self._packed, bias)


def _packed_linear(x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None = None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _one_row_is_faster_plain() -> bool:
    """`F.linear` goes to MKL, which is tuned for Intel. Timing the two would choose wrongly on a busy machine."""
    return torch.backends.mkl.is_available() and "Intel" in str(torch.cpu.get_capabilities().get("cpu_name"))
