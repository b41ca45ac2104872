"""A scale and a bias for each position of the block, and the files that hold them."""

from pathlib import Path
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from dspark_plugin.support import InputError, read_object, validate, without_header, write_object

_FORMAT, _VERSION = "dspark-calibration", 2

COPY_SIZE = 15
"""The slots of a copy. With its anchor it fills one of the smallest tiles that attention kernels work in."""

Positive = Annotated[FiniteFloat, Field(gt=0)]


class Calibration(BaseModel):
    """confidence_k = σ(scale_k · logit_k + bias_k).

    Slot k reads its own logit alone. That keeps calibration causal, which exactness needs.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    scale: tuple[Positive, ...] = Field(min_length=1, fail_fast=True)
    bias: tuple[FiniteFloat, ...] = Field(fail_fast=True)
    copies: "Calibration | None" = None
    """The same for the slots of a copy."""

    @model_validator(mode="after")
    def _same_length(self) -> Self:
        if len(self.scale) != len(self.bias):
            raise ValueError(f"'scale' has {len(self.scale)} values and 'bias' {len(self.bias)}; they must match")
        return self

    @classmethod
    def identity(cls, block_size: int) -> Self:
        return cls(scale=(1.0,) * block_size, bias=(0.0,) * block_size)

    def for_copies(self, size: int) -> "Calibration":
        """The last position that is known stands for those after it."""
        known = self.copies or Calibration.identity(1)
        scale, bias = ((*each, *each[-1:] * size)[:size] for each in (known.scale, known.bias))
        return Calibration(scale=scale, bias=bias)

    def confidences(self, logits: NDArray[np.floating]) -> NDArray[np.float64]:
        """[rows, block_size] raw logits to confidences in [0, 1]. A NaN logit gives 0."""
        with np.errstate(over="ignore"):
            confidences = 1 / (1 + np.exp(-(logits * np.array(self.scale) + np.array(self.bias))))
        return np.where(np.isnan(confidences), 0.0, confidences)


class _SglangTemperatures(BaseModel):
    temperatures: tuple[Annotated[FiniteFloat, Field(ge=1e-6)], ...] = Field(min_length=1, fail_fast=True)


def save_calibration(path: Path, calibration: Calibration, sts: Calibration) -> None:
    """Stock SGLang reads the temperatures of `sts` from the same file, and passes over our keys."""
    temperatures = [1 / scale for scale in sts.scale]
    body = calibration.model_dump(exclude_none=True)
    write_object(path, {"format": _FORMAT, "version": _VERSION, **body, "temperatures": temperatures})


def read_calibration(path: Path) -> Calibration:
    """Our format, or SGLang's STS file."""
    content = read_object(path)
    if "format" in content:
        body = without_header(content, path, format=_FORMAT, version=_VERSION)
        return validate(Calibration, {key: value for key, value in body.items() if key != "temperatures"}, path)
    if "temperatures" in content:
        temperatures = validate(_SglangTemperatures, content, path).temperatures
        return Calibration(scale=tuple(1 / t for t in temperatures), bias=(0.0,) * len(temperatures))
    raise InputError(f"{path} is not a calibration: it has neither our 'format' key nor SGLang's 'temperatures'")


def load_calibration(path: Path | None, block_size: int) -> Calibration:
    """Positions past `block_size` are dropped. No file changes nothing."""
    if path is None:
        return Calibration.identity(block_size)
    found = read_calibration(path)
    if len(found.scale) < block_size:
        raise InputError(
            f"{path} calibrates {len(found.scale)} positions, but blocks have {block_size}. "
            f"Use a calibration made for this drafter, or draft at most {len(found.scale)} tokens"
        )
    return Calibration(scale=found.scale[:block_size], bias=found.bias[:block_size], copies=found.copies)
