"""Normalisation, rotary embedding and the best token."""

import numpy as np
import torch

from dspark_plugin.cpu._graph import kernel_with_result

# Up to this many numbers, the time of a call is its overhead, and NumPy's is a third of torch's.
_SMALL = 32768


@kernel_with_result
def rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    """`weight` must broadcast against `x`."""
    if x.dtype != torch.float32:
        return rms_norm(x.float(), None if weight is None else weight.float(), eps).to(x.dtype)
    if x.numel() > _SMALL:
        normed = x * x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        return normed if weight is None else normed.mul_(weight)
    values = x.numpy()
    values = values / np.sqrt(np.einsum("...i,...i", values, values) / values.shape[-1] + eps)[..., None]
    return torch.from_numpy(values if weight is None else values * weight.numpy())


def rotate_(x: torch.Tensor, cos_sin: torch.Tensor, *, interleaved: bool) -> None:
    """Rotate the leading dimensions of each head, in place.

    `x` is [tokens, heads, head_size]; `cos_sin` is [tokens, 1, rotary_size], cosines first.
    """
    cos, sin = cos_sin.chunk(2, dim=-1)
    rotary = x[..., : cos_sin.shape[-1]]
    first, second = (rotary[..., ::2], rotary[..., 1::2]) if interleaved else rotary.chunk(2, dim=-1)
    first_sin = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    second.mul_(cos).add_(first_sin)


@kernel_with_result
def argmax(logits: torch.Tensor) -> torch.Tensor:
    """Over the last dimension. NumPy's is vectorised, and torch's is not."""
    values = logits.float().numpy()
    if values.ndim == 2 and not values.flags.c_contiguous:  # NumPy would copy the rows first
        return torch.from_numpy(np.array([row.argmax() for row in values]))
    return torch.from_numpy(values.argmax(-1))
