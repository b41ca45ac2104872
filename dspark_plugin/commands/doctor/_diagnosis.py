"""From measured acceptance to its cause: try the usual mistakes, and believe only a gain that is beyond noise."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.commands.doctor._acceptance import Blocks
from dspark_plugin.commands.doctor._variants import AS_GIVEN, OTHER_LAYOUT, OTHER_ROPE
from dspark_plugin.drafter import INCONCLUSIVE, OWN_TARGET, Description, Finding
from dspark_plugin.scheduler import survival
from dspark_plugin.scheduler.confidence import Calibration

FEWEST_ANCHORS = 96

_RUN = 16  # neighbouring anchors share their text, so noise is judged over runs of this many
_SIGMAS, _SIGMAS_IF_SUSPECT = 3.5, 2.0
_WORTH_NAMING, _FAULT = 1.15, 1.3  # a variant's accepted drafts, over those as given
_NOTHING = 0.05  # of first drafts accepted, or of drafts in a round
_WEAK, _MENDED = 2.0, 1.2  # accepted lengths
_FAR_SHORT, _MISCALIBRATED = 0.35, 0.15  # of the drafts that the head predicts; off in mean survival


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    """Measured, greedy. The lists go by position."""

    anchors: int
    accepted_length: float
    conditional: list[float | None]
    survival: list[float]
    predicted_survival: list[float] | None
    variants: dict[str, float]
    """The accepted length under each config that was tried."""
    by_context: dict[str, list[dict[str, float]]]
    """For each `draft_window` that was tried."""


def summarise(
    measured: Mapping[str, Blocks], calibration: Calibration, by_context: dict[str, list[dict[str, float]]]
) -> Acceptance:
    blocks, slots = measured[AS_GIVEN], np.arange(len(calibration.scale))
    exists = blocks.room[:, None] > slots
    passed, reached = (blocks.accepted[:, None] > slots).sum(0), (exists & (blocks.accepted[:, None] >= slots)).sum(0)
    predicted, total = None, np.maximum(exists.sum(0), 1)
    if blocks.confidence_logits is not None:
        predicted = ((survival(calibration.confidences(blocks.confidence_logits)) * exists).sum(0) / total).tolist()
    return Acceptance(
        anchors=len(blocks.accepted),
        accepted_length=blocks.accepted_length,
        conditional=[
            part / whole if whole else None for part, whole in zip(passed.tolist(), reached.tolist(), strict=True)
        ],
        survival=(passed / total).tolist(),
        predicted_survival=predicted,
        variants={name: each.accepted_length for name, each in measured.items()},
        by_context=by_context,
    )


def diagnose(
    found: Acceptance,
    measured: Mapping[str, Blocks],
    variants: Mapping[str, Description],
    dtype: str,
    *,
    suspects: Collection[str],
) -> Iterator[Finding]:
    """`suspects` are the checks that the config alone has failed. Less evidence is needed against those."""
    own = measured[AS_GIVEN]
    if not own.finite.all():
        cause = f"In {dtype} the drafter overflows to NaN in {1 - own.finite.mean():.0%} of its blocks"
        fix = "Serve with --dtype bfloat16" if dtype == "float16" else "Fetch the weights again"
        yield Finding("fault", "dtype", cause, fix)
        return
    if found.anchors < FEWEST_ANCHORS:
        cause = f"The answers gave {found.anchors} blocks, too few to judge acceptance by"
        yield Finding("warning", INCONCLUSIVE, cause, "Give more --prompts, or ones with longer answers")
        return
    sigmas = {name: _SIGMAS_IF_SUSPECT if name.startswith(tuple(suspects)) else _SIGMAS for name in measured}
    better = [name for name, blocks in measured.items() if _is_better(blocks.accepted, own.accepted, sigmas[name])]
    if _is_useless(found):  # a drafter of another target can be a little less wrong under some other config
        better = [name for name in better if found.variants[name] >= _MENDED]
    if better:
        best = max(better, key=lambda name: measured[name].accepted.sum())
        is_far_better = measured[best].accepted.sum() > _FAULT * own.accepted.sum()
        yield _mistake(best, variants, found, grave=is_far_better or _is_useless(found))
    else:
        yield from _judge(found, suspects)


def _is_useless(found: Acceptance) -> bool:
    return min(found.survival[0], found.accepted_length - 1) < _NOTHING


def _is_better(variant: NDArray[np.int64], own: NDArray[np.int64], sigmas: float = _SIGMAS) -> bool:
    if variant.sum() <= _WORTH_NAMING * own.sum() or (variant > 0).mean() < 2 * _NOTHING:
        return False
    gains = np.add.reduceat(variant - own, np.arange(0, len(own), _RUN))
    return bool(gains.mean() > sigmas * gains.std(ddof=1) / np.sqrt(len(gains)))


def _mistake(name: str, variants: Mapping[str, Description], found: Acceptance, *, grave: bool) -> Finding:
    own, better = variants[AS_GIVEN], variants[name]
    gain = f"accepted length is {found.variants[name]:.2f}, against {found.accepted_length:.2f} as given"
    if name == OTHER_LAYOUT:
        check, cause = "layout", f"The anchor layout is wrong, or missing from the config: with the other one, {gain}"
        fix = f"Set 'sample_from_anchor' to {str(better.sample_from_anchor).lower()} in config.json"
        if own.dialect == "speculators":
            fix += f", and 'speculative_tokens' to {own.block_size + (1 if better.sample_from_anchor else -1)}"
    elif name == OTHER_ROPE:
        check, cause = "rope", f"The RoPE style is wrong, or missing from the config: with the other one, {gain}"
        fix = f"Set 'is_neox_style' to {str(better.backbone and better.backbone.is_neox_style).lower()} in config.json"
    elif own.backbone and better.backbone and own.backbone != better.backbone:
        key, value = name.split()
        stated, whose = own.backbone.rope_parameters.get(key, 1), "the target's " * (value != "1")
        check, cause = "rope", f"Its {key!r} of {stated:.10g} is wrong: with {whose}{value}, {gain}"
        fix = f"Set {key!r} to {value} in config.json"
    elif better.mask_token_id != own.mask_token_id:
        check, cause = "mask token", f"The mask token {own.mask_token_id} is wrong: with {name}, {gain}"
        fix = f"Set 'mask_token_id' to the one that it was trained with; the best tried is {better.mask_token_id}"
    else:
        check, cause = "taps", f"The taps {list(own.target_layer_ids)} are wrong: with {name}, {gain}"
        key, first = ("aux_hidden_state_layer_ids", 1) if own.dialect == "speculators" else ("target_layer_ids", 0)
        tried = [tap + first for tap in better.target_layer_ids]
        fix = f"Set {key!r} to the list that it was trained with, counting from {first}; the best tried is {tried}"
    return Finding("fault" if grave else "warning", check, cause, fix)


def _judge(found: Acceptance, suspects: Collection[str]) -> Iterator[Finding]:
    drafts, predicted = sum(found.survival), found.predicted_survival
    figures = (
        f"{found.survival[0]:.0%} of first drafts are accepted, and accepted length is {found.accepted_length:.2f}"
    )
    if _is_useless(found) or (predicted and drafts < _FAR_SHORT * sum(predicted)):
        expectation = f", where its own confidence head expects {1 + sum(predicted):.2f}" if predicted else ""
        cause = (
            f"The drafter does not work with this target: {figures}{expectation}. No other layout, RoPE style, mask "
            "token or nearby taps help, so it was most likely trained for another target"
        )
        yield Finding("fault", "acceptance", cause, f"Check 'target_layer_ids' and 'mask_token_id'. {OWN_TARGET}")
        return
    if found.accepted_length < _WEAK:
        cause = f"The drafter works, but it is weak on this text: {figures}. It will pay only under a light load"
        fix = f"Check the {' and the '.join(sorted(suspects))} first" if suspects else "Train it on text like yours"
        yield Finding("note", "acceptance", cause, fix)
    if predicted and (gap := float(np.abs(np.subtract(predicted, found.survival)).mean())) > _MISCALIBRATED:
        cause = (
            f"The confidence head expects {sum(predicted):.2f} drafts of a block to be accepted, and {drafts:.2f} are "
            f"when decoding is greedy: survival is off by {gap:.0%}"
        )
        yield Finding("note", "calibration", cause, "Keep policy auto, which corrects that from traffic")
