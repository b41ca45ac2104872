"""Fast stand-ins for the kernels of a DSpark step.

SGLang's own CPU paths are references: they work on every row of every block, or run in Triton's
interpreter. Each torch version takes the original, and leaves to it whatever is not the common case.
"""

import functools
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from sglang.kernels.ops.speculative.dspark.dspark_verify_window import RaggedVerifyWindow
from sglang.srt.speculative.ragged_verify import ragged_verify_compact_enabled
from torch import Tensor

from dspark_plugin.cpu import argmax, kernel, kernel_with_result

_strided: dict[tuple[float, int, int], NDArray[np.float32]] = {}


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """[rows] indices, in proportion to [rows, vocabulary] `weights`."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    return drawn[:, 0].clamp_(max=weights.shape[-1] - 1)


def seeded_draw(original: Callable[..., Tensor], logprobs: Tensor, seed: Tensor, positions: Tensor) -> Tensor:
    """SGLang's own needs its compiled kernels. This has the same law, and other numbers than a GPU for a seed."""
    keys = zip(seed.tolist(), positions.tolist(), strict=True)
    uniforms = [np.random.default_rng([key % 2**64, position]).random() for key, position in keys]
    return _draw(logprobs.double().softmax(-1), torch.tensor(uniforms, dtype=torch.float64))[:, None]


def markov_step(original: Callable[..., Tensor], cls: Any, **given: Any) -> Tensor:
    """The same law as SGLang's, from one random number a row in place of one a token."""
    base, bias, temperatures = given["base_logits"], given["bias"], given["temperatures"]
    if base.shape != bias.shape or any(given.get(name) for name in ("gather", "softcap", "vocab_limit", "fold")):
        return original(cls, **given)
    logits = torch.add(base, bias, out=given.get("logits_out"))
    tokens = argmax(logits)
    if given.get("has_sampled_rows") is not False:
        _draw_sampled_rows(tokens, logits, temperatures, given["key"], given["offset"], given["step"])
    return tokens


@kernel
def _draw_sampled_rows(
    tokens: Tensor, logits: Tensor, temperatures: Tensor, key: int, offset: Tensor, step: int
) -> None:
    if (sampled := temperatures != 0).any():
        uniforms = np.random.default_rng([key, int(offset), step]).random(len(logits))
        probs = (logits[sampled].float() / temperatures[sampled, None]).softmax(-1)
        tokens[sampled] = _draw(probs, torch.from_numpy(uniforms)[sampled])


def as_one_launch(original: Callable[..., Any], owner: Any, **given: Any) -> Any:
    """For a reference that reads its tensors on the host, where a GPU has one kernel."""
    return kernel_with_result(functools.partial(original, owner))(**given)


def best_tokens(original: Callable[..., Tensor], logits: Tensor) -> Tensor:
    return argmax(logits)


def ragged_window(original: Callable[..., Any], cls: Any, *, batch: Any, layout: Any, **given: Any) -> Any:
    """The verified rows of every block, packed, and padded to the graph's size."""
    lengths, stride = layout.verify_lens.numpy(), given["verify_num_draft_tokens"]
    requests, slots = (np.arange(stride) < lengths[:, None]).nonzero()
    positions = batch.seq_lens.numpy()[requests] + slots
    table = given["model_runner"].req_to_token_pool.req_to_token.numpy()
    tokens = np.concatenate([given["draft_block_ids"].numpy()[:, :1], given["draft_tokens"].numpy()], axis=1)
    window = {
        "positions": positions,
        "verify_cache_loc": table[batch.req_pool_indices.numpy()[requests], positions].astype(np.int64),
        "verify_ids": tokens[requests, slots],
        "window_index": requests * stride + slots,
    }
    padding = np.zeros(layout.graph_num_tokens - len(slots), dtype=np.int64)
    return RaggedVerifyWindow(
        **{
            name: torch.from_numpy(np.concatenate([values, padding - (name == "window_index")]))
            for name, values in window.items()
        }
    )


def best_lengths(original: Callable[..., Tensor], cls: Any, **given: Any) -> Tensor:
    return original(cls, **given) if given["budget"] else torch.ones(len(given["confidence"]), dtype=torch.int32)


def scatter(original: Callable[..., Tensor], cls: Any, *, compact: Tensor, layout: Any, **given: Any) -> Tensor:
    """Rows past a request's length hold what an earlier step left there. No result depends on them."""
    if compact.dtype != torch.float32:
        return original(cls, compact=compact, layout=layout, **given)
    verified = np.arange(given["verify_num_draft_tokens"]) < layout.verify_lens.numpy()[:, None]
    purpose = given["fill_value"], verified.shape[1], compact.shape[1]
    if len(_strided.get(purpose, ())) < len(verified):
        _strided[purpose] = np.zeros((*verified.shape, compact.shape[1]), dtype=np.float32)
    strided = _strided[purpose][: len(verified)]
    strided[verified] = compact.numpy()[: verified.sum()]
    return torch.from_numpy(strided.reshape(-1, compact.shape[1]))


def scatter_into(original: Callable[..., Tensor], *, out: Tensor, **given: Any) -> Tensor:
    _scatter_into(out, **given)
    return out


@kernel
def _scatter_into(
    out: Tensor, *, compact: Tensor, verify_lens: Tensor, stride: int, fill_value: float, point_mass_fill: bool = False
) -> None:
    rows = torch.from_numpy(np.flatnonzero(np.arange(stride) < verify_lens.numpy()[:, None]))
    out.fill_(fill_value)
    if point_mass_fill:
        out[:, 0] = 0
    out.index_copy_(0, rows, compact[: len(rows)])


def accept(original: Callable[..., Any], **given: Any) -> Any:
    """Leave out the slots that no request verified."""
    layout, candidates, block = given.get("cutoff_layout"), given["candidates"], given["draft_block"]
    if layout is None or given.get("block_verification") or not ragged_verify_compact_enabled():
        return original(**given)
    width = int(layout.verify_lens.numpy().max())
    logits = given["target_logits"].view(*candidates.shape, -1)
    if width == 1 and block.greedy_mask.numpy().all():
        nothing = torch.zeros(len(candidates), dtype=torch.int32)
        return nothing, argmax(logits[:, 0]), nothing
    width = min(width + 1, candidates.shape[1])  # SGLang tests one draft past the cut
    step_logits = block.corrected_logits
    narrowed = {
        "candidates": candidates[:, :width].contiguous(),
        "target_logits": logits[:, :width].flatten(0, 1).contiguous(),
        "draft_block": msgspec.structs.replace(
            block,
            draft_tokens=block.draft_tokens[:, : width - 1],
            corrected_logits=None if step_logits is None else step_logits[:, : width - 1],
        ),
        "gamma": width - 1,
        "verify_num_draft_tokens": width,
    }
    return original(**given | narrowed)


def out_tokens(original: Callable[..., Tensor], cls: Any, **given: Any) -> Tensor:
    """Each request's accepted drafts, its bonus token, and zeros."""
    tokens = torch.zeros(len(given["bonus"]), given["verify_num_draft_tokens"], dtype=torch.long)
    _write_tokens(tokens, given["draft_tokens"], given["correct_len"], given["bonus"])
    return tokens


@kernel
def _write_tokens(tokens: Tensor, drafts: Tensor, accepted: Tensor, bonus: Tensor) -> None:
    rows, counts, block_size = tokens.numpy(), accepted.numpy(), drafts.shape[1]
    if counts.any():
        rows[:, :block_size] = drafts.numpy() * (np.arange(block_size) < counts[:, None])
    rows[np.arange(len(rows)), counts] = bonus.numpy()


def reject(original: Callable[..., None], **given: Any) -> None:
    """Rejection sampling along each chain, with SGLang's random numbers."""
    if given.get("block_verification"):
        return original(**given)
    drafts, target_probs, draft_probs = given["candidates"][:, 1:], given["target_probs"], given["draft_probs"]
    requests, slots = drafts.shape
    target_chance, draft_chance = (
        p[:, :slots].gather(2, drafts[..., None])[..., 0] for p in (target_probs, draft_probs)
    )
    accepted = (given["uniform_samples"] * draft_chance.nan_to_num(1.0) < target_chance).cumprod(1).sum(1)
    rows = torch.arange(requests)
    rejected = draft_probs[rows, accepted.clamp(max=slots - 1)].nan_to_num_(0.0) * (accepted < slots)[:, None]
    last = target_probs[rows, accepted]
    residual = (last - rejected).clamp_(min=0)
    residual = torch.where(residual.sum(-1, keepdim=True) > 0, residual, last)
    tokens = torch.nn.functional.pad(drafts, (0, 1))
    tokens[rows, accepted] = _draw(residual, given["uniform_samples_for_final_sampling"])
    index = given["retrive_index"]
    given["predicts"][index] = tokens.to(given["predicts"].dtype)
    given["accept_index"].copy_(index)
    given["accept_token_num"].copy_(accepted)
    return None


def assign_slots(
    original: Callable[..., None], rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _: int
) -> None:
    """Deal out new cache slots to the requests, in order."""
    counts = (ends - starts).numpy()
    positions = np.arange(counts.sum()) + np.repeat(ends.numpy() - counts.cumsum(), counts)
    table.numpy()[np.repeat(rows.numpy(), counts), positions] = slots.numpy()[: len(positions)]


def move_in_cache(original: Callable[..., None], pool: Any, targets: Tensor, sources: Tensor) -> None:
    """On a GPU this is one launch for all layers."""
    if (moves := targets != sources).any():
        for cache in (*pool.k_buffer, *pool.v_buffer):
            cache[targets[moves]] = cache[sources[moves]]
