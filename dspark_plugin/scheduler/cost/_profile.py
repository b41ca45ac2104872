"""Profile files: our format, and SGLang's two cost tables."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt, field_validator

from dspark_plugin.scheduler.confidence import Calibration
from dspark_plugin.scheduler.cost._model import CostModel, Curve
from dspark_plugin.support import InputError, read_object, validate, without_header, write_object

logger = logging.getLogger(__name__)

_FORMAT, _VERSION = "dspark-profile", 3
_TABLE_REQUESTS, _TABLE_BLOCK_SIZE = 512, 7

Numbers = Annotated[list[FiniteFloat], Field(min_length=1, fail_fast=True)]
Sizes = Annotated[
    tuple[PositiveInt, ...], Field(fail_fast=True), AfterValidator(lambda sizes: tuple(sorted(set(sizes))))
]


class _Points(BaseModel):
    """A curve's lists, each checked only up to its first bad value."""

    at: list[float] = Field(default=[], fail_fast=True)
    seconds: list[float] = Field(default=[], fail_fast=True)


class Profile(BaseModel):
    """A cost model, with where it came from."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    origin: str = ""
    modelled: bool = False
    """Worked out from a data sheet. It serves `dspark plan`, and no server."""
    key: dict[str, str] = {}
    """The set-up that it was learned on. Empty if it does not say."""
    calibrations: dict[Literal["greedy", "sampled", "constrained"], Calibration] = {}
    fixed_seconds: float = 0.0
    requests: Curve = Curve()
    verify: Curve
    draft: Curve = Curve()
    kv_seconds_per_token: float = 0.0
    draft_kv_seconds_per_token: float = 0.0
    attention_seconds_per_pair: float = 0.0
    ragged_seconds: float = 0.0
    eager_seconds: float = 0.0
    draft_eager_seconds: float = 0.0
    sampling_seconds_per_token: float = 0.0
    draft_sampling_seconds_per_request: float = 0.0
    lookup_seconds: float = 0.0
    tree_seconds: float = 0.0
    shortlist_saving: float = CostModel.shortlist_saving
    buckets: Sizes = ()
    bucket_requests: PositiveInt | None = None
    widths: dict[PositiveInt, Sizes] = {}
    draft_requests: PositiveInt | None = None

    @field_validator("requests", "verify", "draft", mode="before")
    @classmethod
    def _stop_at_the_first_bad_point(cls, curve: Any) -> Any:
        if isinstance(curve, dict):
            _Points.model_validate(curve)
        return curve

    @classmethod
    def of(cls, model: CostModel, **about: Any) -> Self:
        return cls(**{field.name: getattr(model, field.name) for field in dataclasses.fields(model)}, **about)

    def content(self) -> dict[str, Any]:
        return {"format": _FORMAT, "version": _VERSION, **self.model_dump(exclude_none=True)}

    @property
    def block_size(self) -> int | None:
        stated = self.key.get("block_size", "")
        return int(stated) if stated.isdecimal() and 0 < int(stated) <= 64 else None

    @property
    def cost(self) -> CostModel:
        return CostModel(**{field.name: getattr(self, field.name) for field in dataclasses.fields(CostModel)})


class _SglangTokenTable(BaseModel):
    sample_batch_tokens: Numbers
    sample_steps_per_sec: list[Annotated[FiniteFloat, Field(gt=1e-9)]] = Field(fail_fast=True)


class _SglangAdditiveTable(BaseModel):
    bias_seconds: FiniteFloat
    bs_probes: Numbers
    alpha_seconds: Numbers
    m_probes: Numbers
    theta_seconds: Numbers


def _read_table(path: Path) -> BaseModel:
    content = read_object(path)
    if "format" in content:
        return validate(Profile, without_header(content, path, format=_FORMAT, version=_VERSION), path)
    if "sample_batch_tokens" in content:
        return validate(_SglangTokenTable, content, path)
    if "bias_seconds" in content:
        return validate(_SglangAdditiveTable, content, path)
    raise InputError(
        f"{path} is not a cost profile: it has neither our 'format' key "
        "nor SGLang's 'sample_batch_tokens' or 'bias_seconds'"
    )


def stated_costs(path: Path) -> dict[Literal["tokens", "requests"], list[tuple[float, float]]]:
    """A step's seconds at each size, as a file that loads states them: before a stretch that falls is flattened."""
    table = _read_table(path)
    if isinstance(table, _SglangTokenTable):
        seconds = [1 / rate for rate in table.sample_steps_per_sec]
        return {"tokens": sorted(zip(table.sample_batch_tokens, seconds, strict=True))}
    if isinstance(table, _SglangAdditiveTable):
        theta, alpha = (
            np.add(table.bias_seconds, rise).tolist() for rise in (table.theta_seconds, table.alpha_seconds)
        )
        return {
            "tokens": sorted(zip(table.m_probes, theta, strict=True)),
            "requests": sorted(zip(table.bs_probes, alpha, strict=True)),
        }
    assert isinstance(table, Profile)
    seconds = table.cost.seconds(requests=1, tokens=np.array(table.verify.at), context_tokens=0).tolist()
    return {"tokens": list(zip(table.verify.at, seconds, strict=True))}


def load_profile(path: Path, *, quiet: bool = False) -> Profile:
    """Unless `quiet`, a stretch where cost falls gets a warning."""
    table = _read_table(path)
    try:
        profile = _to_profile(table, None if quiet else path)
        smallest = profile.cost.seconds(requests=1, tokens=1, context_tokens=0, drafts=False)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if smallest <= 0:
        raise InputError(f"{path} prices a step at no time at all. Measure it again, or leave the profile out")
    return profile


def save_profile(path: Path, profile: Profile) -> None:
    write_object(path, profile.content())


def in_format(profile: Profile, format: str, *, context: int, block_size: int | None) -> dict[str, Any]:
    if format == "dspark":
        return profile.content()
    if profile.modelled:
        raise InputError("this profile is a model, and SGLang's tables could not say so. Measure one with --target")
    table = additive_table if format == "sglang-additive" else token_table
    block_size = block_size or profile.block_size or _TABLE_BLOCK_SIZE
    return table(profile.cost, context_per_request=context, max_requests=_TABLE_REQUESTS, block_size=block_size)


def additive_table(cost: CostModel, *, context_per_request: int, max_requests: int, block_size: int) -> dict[str, Any]:
    """SGLang's table in requests and tokens. It has no context term, so one length is priced into the requests."""
    requests, tokens = _probes(max_requests, cost.requests, cost.draft), _token_probes(cost, max_requests, block_size)
    attention = cost.attention_seconds_per_pair * context_per_request
    # Both columns are of steps that draft, which stock SGLang never runs in a graph of one width.
    alpha = cost.seconds_as_run(requests, requests * context_per_request, True, False, *cost.as_run(1))
    padded, eager = cost.as_run(tokens)
    theta = cost.verify(padded) + attention * padded + eager * cost.eager_seconds
    return {
        "bias_seconds": alpha[0],
        "bs_probes": requests.tolist(),
        "alpha_seconds": (alpha - alpha[0]).tolist(),
        "m_probes": tokens.tolist(),
        "theta_seconds": (theta - theta[0]).tolist(),
    }


def token_table(cost: CostModel, *, context_per_request: int, max_requests: int, block_size: int) -> dict[str, Any]:
    """SGLang's table in tokens alone, for whole blocks. It looks up the probe below, so the probes lie close."""
    tokens = _token_probes(cost, max_requests, block_size)
    requests = np.ceil(tokens / (block_size + 1))
    seconds = cost.seconds(requests=requests, tokens=tokens, context_tokens=requests * context_per_request)
    return {
        "sample_batch_tokens": tokens.tolist(),
        "sample_steps_per_sec": (1 / seconds).tolist(),
        "max_batch_tokens": int(tokens[-1]),
    }


def _token_probes(cost: CostModel, max_requests: int, block_size: int) -> NDArray[np.int64]:
    most = max_requests * (block_size + 1)
    edges = [edge for bucket in cost.buckets for edge in (bucket, bucket + 1) if edge < most]
    return np.union1d(np.geomspace(1, most, 96).round(), [*_probes(most, cost.verify), *edges]).astype(np.int64)


def _probes(most: int, *curves: Curve) -> NDArray[np.int64]:
    return np.unique([1, most, *(round(at) for curve in curves for at in curve.at if 1 < at < most)])


def _to_profile(table: BaseModel, path: Path | None) -> Profile:
    if isinstance(table, _SglangTokenTable):
        seconds = [1 / rate for rate in table.sample_steps_per_sec]
        start, verify = _rise(table.sample_batch_tokens, seconds, "sample_batch_tokens", path)
        return Profile(origin="SGLang's table in tokens", fixed_seconds=start, verify=verify)
    if isinstance(table, _SglangAdditiveTable):
        alpha, requests = _rise(table.bs_probes, table.alpha_seconds, "bs_probes", path)
        theta, verify = _rise(table.m_probes, table.theta_seconds, "m_probes", path)
        fixed = max(table.bias_seconds + alpha + theta, 0.0)
        return Profile(origin="SGLang's additive table", fixed_seconds=fixed, requests=requests, verify=verify)
    assert isinstance(table, Profile)
    return table


def _rise(probes: Sequence[float], seconds: Sequence[float], name: str, path: Path | None) -> tuple[float, Curve]:
    """Split one column of an SGLang table into its first value and a curve that rises from 0."""
    if len(probes) != len(seconds):
        raise ValueError(f"{name!r} has {len(probes)} probes but {len(seconds)} values; they must match")
    if len(set(probes)) != len(probes):
        raise ValueError(f"{name!r} repeats a probe; keep one value for each")
    order = np.argsort(probes)
    measured = np.array(seconds)[order]
    rising = np.maximum.accumulate(measured)
    if path and (rising > measured).any():
        logger.warning("%s: cost falls as %r rises, which no hardware does; reading it as flat there.", path, name)
    return rising[0].item(), Curve(tuple(sorted(probes)), tuple((rising - rising[0]).tolist()))
