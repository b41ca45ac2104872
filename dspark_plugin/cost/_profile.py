"""Profile files: our format, and SGLang's two cost tables."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from dspark_plugin._errors import InputError
from dspark_plugin._files import read_object, validate, without_header, write_object
from dspark_plugin.cost._model import CostModel, Curve

logger = logging.getLogger(__name__)

_FORMAT, _VERSION = "dspark-profile", 1

Numbers = Annotated[list[FiniteFloat], Field(min_length=1)]


class _Profile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    origin: str = ""
    fixed_seconds: float = 0.0
    requests: Curve = Curve()
    verify: Curve
    draft: Curve = Curve()
    kv_seconds_per_token: float = 0.0
    draft_kv_seconds_per_token: float = 0.0


class _SglangTokenTable(BaseModel):
    sample_batch_tokens: Numbers
    sample_steps_per_sec: list[Annotated[FiniteFloat, Field(gt=1e-9)]]


class _SglangAdditiveTable(BaseModel):
    bias_seconds: FiniteFloat
    bs_probes: Numbers
    alpha_seconds: Numbers
    m_probes: Numbers
    theta_seconds: Numbers


def load_profile(path: Path) -> CostModel:
    """Read a cost model. It has no buckets: those belong to the running engine."""
    content = read_object(path)
    if "format" in content:
        table: BaseModel = validate(_Profile, without_header(content, path, format=_FORMAT, version=_VERSION), path)
    elif "sample_batch_tokens" in content:
        table = validate(_SglangTokenTable, content, path)
    elif "bias_seconds" in content:
        table = validate(_SglangAdditiveTable, content, path)
    else:
        raise InputError(
            f"{path} is not a cost profile: it has neither our 'format' key "
            "nor SGLang's 'sample_batch_tokens' or 'bias_seconds'"
        )
    try:
        model = _to_model(table, path)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if model.seconds(requests=1, tokens=1, context_tokens=0) <= 0:
        raise InputError(f"{path} prices a step at no time at all. Measure it again, or leave the profile out")
    return model


def save_profile(path: Path, model: CostModel, *, origin: str) -> None:
    """`origin` says whether the costs were measured or modelled, and on what."""
    body = dataclasses.asdict(model)
    del body["buckets"]
    write_object(path, {"format": _FORMAT, "version": _VERSION, "origin": origin, **body})


def _to_model(table: BaseModel, path: Path) -> CostModel:
    if isinstance(table, _SglangTokenTable):
        seconds = [1 / rate for rate in table.sample_steps_per_sec]
        start, verify = _rise(table.sample_batch_tokens, seconds, "sample_batch_tokens", path)
        return CostModel(fixed_seconds=start, verify=verify)
    if isinstance(table, _SglangAdditiveTable):
        alpha, requests = _rise(table.bs_probes, table.alpha_seconds, "bs_probes", path)
        theta, verify = _rise(table.m_probes, table.theta_seconds, "m_probes", path)
        return CostModel(fixed_seconds=max(table.bias_seconds + alpha + theta, 0.0), requests=requests, verify=verify)
    return CostModel(**{name: value for name, value in table if name != "origin"})


def _rise(probes: Sequence[float], seconds: Sequence[float], name: str, path: Path) -> tuple[float, Curve]:
    """Split one column of an SGLang table into its first value and a curve that rises from 0."""
    if len(probes) != len(seconds):
        raise ValueError(f"{name!r} has {len(probes)} probes but {len(seconds)} values; they must match")
    if len(set(probes)) != len(probes):
        raise ValueError(f"{name!r} repeats a probe; keep one value for each")
    order = np.argsort(probes)
    measured = np.array(seconds)[order]
    rising = np.maximum.accumulate(measured)
    if (rising > measured).any():
        logger.warning("%s: cost falls as %r rises, which no hardware does; reading it as flat there.", path, name)
    return rising[0].item(), Curve(tuple(sorted(probes)), tuple((rising - rising[0]).tolist()))
