"""Checks on cost tables and calibrations."""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from dspark_plugin.drafter import Finding
from dspark_plugin.scheduler.confidence import load_calibration, read_calibration
from dspark_plugin.scheduler.cost import load_profile, stated_costs
from dspark_plugin.support import InputError, read_object

_NOISE, _NO_RISE = 0.05, 0.005  # of a step's time
_MEASURE_AGAIN = "Measure it again on a quiet machine with `dspark profile`, or leave it out: `auto` needs no table"
_WIDEST_SCALE = 10


def check_cost_table(path: Path) -> Iterator[Finding]:
    """A file that is no cost table at all is unusable input, and no finding."""
    is_table = read_object(path).keys() & {"verify", "sample_batch_tokens", "bias_seconds"}
    try:
        profile = load_profile(path, quiet=True)
    except InputError as error:
        if not is_table:
            raise
        yield Finding.of_error("cost table", error, _MEASURE_AGAIN)
        return
    for unit, points in stated_costs(path).items():
        sizes, seconds = zip(*points, strict=True)
        highest = list(accumulate(seconds, max))
        noise = min(max(1 - cost / most for cost, most in zip(seconds, highest, strict=True)), _NOISE)
        if unit == "tokens" and highest[-1] <= seconds[0] * (1 + max(_NO_RISE, 2 * noise)):
            cause = (
                f"In {path}, cost never rises with tokens{' beyond its noise' * (noise > _NO_RISE)}: a step takes "
                f"{1000 * seconds[0]:.4f} ms at {sizes[0]:g} and {1000 * seconds[-1]:.4f} ms at {sizes[-1]:g}. "
                "By it every draft is free, so none would be trimmed"
            )
            yield Finding("fault", "cost table", cause, _MEASURE_AGAIN)
        elif falls := [at for at, cost in enumerate(seconds) if cost < highest[at] * (1 - _NOISE)]:
            cause = (
                f"In {path}, cost falls by more than noise as {unit} rise: from {1000 * highest[falls[0]]:.2f} ms "
                f"to {1000 * seconds[falls[0]]:.2f} ms at {sizes[falls[0]]:g}"
            )
            yield Finding("fault", "cost table", cause, _MEASURE_AGAIN)
    if profile.modelled:
        cause = f"{path} is a model and not a measurement, so it is a poor start for a server"
        yield Finding("note", "cost table", cause, "Use it only with `dspark plan`")


def check_calibration(path: Path, block_size: int | None) -> Iterator[Finding]:
    is_calibration = read_object(path).keys() & {"scale", "temperatures"}
    again = "Fit it again with `dspark calibrate`, or leave it out: `auto` calibrates itself"
    try:
        scales = read_calibration(path).scale
        load_calibration(path, block_size or 1)
    except InputError as error:
        if not is_calibration:
            raise
        yield Finding.of_error("calibration", error, again)
        return
    if block_size and len(scales) > block_size:
        cause = f"{path} calibrates {len(scales)} positions and blocks have {block_size}, so it is another drafter's"
        yield Finding("warning", "calibration", cause, again)
    if wild := [at for at, scale in enumerate(scales, 1) if not 1 / _WIDEST_SCALE < scale < _WIDEST_SCALE]:
        cause = (
            f"{path} has a temperature of {1 / scales[wild[0] - 1]:.3g} at position {wild[0]}, as a failed fit would"
        )
        yield Finding("warning", "calibration", cause, again)
