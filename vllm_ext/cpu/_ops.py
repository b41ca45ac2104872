"""The ops of vLLM's compiled extension that a model calls with no fallback."""

import torch

from dspark_plugin.cpu import rms_norm, rotate_


def _rms_norm(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> None:
    if weight is not None and weight.dim() == 2:  # a row for each index of x's first dimension
        weight = weight.view(len(weight), *[1] * (x.dim() - 2), -1)
    out.copy_(rms_norm(x, weight, eps))


def _rotary_embedding(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
) -> None:
    cos_sin = cos_sin_cache[positions.view(-1, 1)]
    for x in (query, key):
        if x is not None:
            rotate_(x.view(len(cos_sin), -1, head_size), cos_sin, interleaved=not is_neox)


def _silu_and_mul(out: torch.Tensor, x: torch.Tensor) -> None:
    gate, up = x.chunk(2, dim=-1)
    torch.mul(torch.nn.functional.silu(gate), up, out=out)


def _bind_memory(nodes: list[int]) -> None:
    """Memory placement is left to the operating system."""


_library = torch.library.Library("_C", "FRAGMENT")
for _schema, _kernel in {
    "rms_norm(Tensor(a!) out, Tensor input, Tensor? weight, float epsilon) -> ()": _rms_norm,
    "rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, "
    "Tensor cos_sin_cache, bool is_neox) -> ()": _rotary_embedding,
    "silu_and_mul(Tensor(a!) out, Tensor input) -> ()": _silu_and_mul,
    "init_cpu_memory_env(int[] node_ids) -> ()": _bind_memory,
}.items():
    _library.impl(_library.define(_schema), _kernel, "CompositeExplicitAutograd")
