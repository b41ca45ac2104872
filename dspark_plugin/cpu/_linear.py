"""Linear layers with weights packed for oneDNN.

On some CPUs `F.linear` takes twice as long for two rows as for one, which alone would make verifying a
draft a loss. Packed weights take about the same time for both.
"""

import torch
import torch.nn.functional as F


class PackedLinear:
    """x @ weight.T + bias. It computes in float32, the one type that is fast on every CPU."""

    def __init__(self, weight: torch.Tensor) -> None:
        weight = weight.detach().float().contiguous()
        self._packed = torch.backends.mkldnn.is_available() and weight.numel() > 0
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight) if self._packed else weight

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if x.dtype != torch.float32:
            return self(x.float(), None if bias is None else bias.float()).to(x.dtype)
        if not self._packed:
            return F.linear(x, self._weight, bias)
        return torch.ops.mkldnn._linear_pointwise.default(x, self._weight, bias, "none", [], "")
