"""Muon for the layers' matrices, and AdamW for the rest."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dspark_plugin.drafter.model import Drafter

_WARM_UP, _COOL_DOWN = 0.03, 0.5  # shares of the run
_MOMENTUM, _WEIGHT_DECAY = 0.9, 0.05
_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 5  # Jordan et al., 2024


class _Muon(torch.optim.Optimizer):
    """torch's own computes in bfloat16, which most CPUs emulate, far too slowly."""

    def __init__(self, matrices: Iterable[nn.Parameter]) -> None:
        super().__init__(matrices, {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        [group] = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            update = _orthogonal(matrix.grad.lerp(momentum, _MOMENTUM))
            # Of the size of AdamW's updates, so that one rate serves both.
            matrix.mul_(1 - group["lr"] * _WEIGHT_DECAY).sub_(
                update, alpha=group["lr"] * 0.2 * max(matrix.shape) ** 0.5
            )


def _orthogonal(matrix: Tensor) -> Tensor:
    tall = matrix.shape[0] > matrix.shape[1]
    wide = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    wide = wide.bfloat16() if wide.is_cuda else wide
    for _ in range(_ITERATIONS):
        gram = wide @ wide.T
        wide = torch.addmm(
            wide, torch.addmm(gram, gram, gram, beta=_QUINTIC[1], alpha=_QUINTIC[2]), wide, beta=_QUINTIC[0]
        )
    return wide.T if tall else wide


def optimisers(drafter: Drafter) -> list[torch.optim.Optimizer]:
    learned = {name: parameter for name, parameter in drafter.named_parameters() if parameter.requires_grad}
    matrices = [
        learned.pop(name) for name in list(learned) if name.startswith(("layers.", "fc.")) and learned[name].ndim == 2
    ]
    return [_Muon(matrices), torch.optim.AdamW(learned.values(), betas=(0.9, 0.98), weight_decay=0.0, fused=True)]


def default_rate(width: int, *, fine_tuning: bool) -> float:
    """The published recipe's 6e-4 at a width of 2,560, and more for a narrower drafter."""
    return 6e-4 * (2560 / width) ** 0.75 / (4 if fine_tuning else 1)


def schedule(done: float) -> float:
    """The share of the full rate, by the share of the run that is over."""
    return min(0.05 + done / _WARM_UP, 1.0, 0.02 + (1 - done) / _COOL_DOWN)
