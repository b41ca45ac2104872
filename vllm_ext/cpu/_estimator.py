"""The prediction of vLLM's acceptance estimator in torch. Interpreted, it takes 25 ms for each draft."""

import functools
from typing import Any

import torch
from torch import Tensor

from dspark_plugin.cpu import kernel
from dspark_plugin.runtime import cpu_interprets_all_kernels


@functools.cache
def prepare_estimator() -> None:
    from vllm.v1.worker.gpu.spec_decode.acceptance_estimator import _MAX_LOG_ODDS, OnlineAcceptanceEstimator

    own_predict = OnlineAcceptanceEstimator.predict

    def predict(estimator: Any, *given: Any) -> None:
        if cpu_interprets_all_kernels() or not hasattr(estimator, "valid"):  # vLLM 0.35 has another kernel
            return own_predict(estimator, *given)
        tables = estimator.features, estimator.valid, estimator.predictions
        return _predict(
            *given, slope=estimator.slope, intercepts=estimator.intercepts, tables=tables, most=_MAX_LOG_ODDS
        )

    OnlineAcceptanceEstimator.predict = predict


@kernel
def _predict(
    logits: Tensor,
    rows: Tensor,
    slots: Tensor,
    confidences: Tensor,
    temperatures: Tensor,
    *,
    slope: Tensor,
    intercepts: Tensor,
    tables: tuple[Tensor, Tensor, Tensor],
    most: float,
) -> None:
    """A draft's feature is the log-odds of the likeliest token. `rows` is negative for padding."""
    tokens = (rows[: len(logits)] >= 0).nonzero().flatten()
    requests = tokens // len(intercepts) if slots.dim() else tokens
    rows, slots = rows[tokens].long(), (slots[tokens] if slots.dim() else slots.expand(len(tokens))).long()
    scaled = logits[tokens].float() / temperatures[rows].where(temperatures[rows] > 0, 1.0)[:, None]
    best, place = scaled.max(dim=1, keepdim=True)
    others = (scaled - best).exp().scatter(1, place, 0).sum(dim=1)
    is_valid = others < torch.inf
    features = -others.where(is_valid, 1.0).log().clamp(-most, most)
    confidences[requests, slots] = chances = torch.sigmoid(slope * features + intercepts[slots]) * is_valid
    for table, values in zip(tables, (features, is_valid, chances), strict=True):
        table[rows, slots] = values
