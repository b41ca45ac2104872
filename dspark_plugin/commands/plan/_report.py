"""`dspark plan`: will DSpark pay here?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dspark_plugin.commands.plan import _simulation
from dspark_plugin.commands.plan._workload import PAPER_ACCEPTED_LENGTH, PAPER_BLOCK_SIZE, Workload, recorded, synthetic
from dspark_plugin.runtime.serving import TREE_NODES
from dspark_plugin.scheduler import Options, tuning
from dspark_plugin.scheduler.confidence import load_recording
from dspark_plugin.scheduler.cost import Profile
from dspark_plugin.scheduler.sources import guessed_surplus
from dspark_plugin.support import InputError
from dspark_plugin.support.reports import progress


@dataclass(frozen=True, kw_only=True)
class Row:
    policy: str
    concurrency: int
    tokens_per_s: float
    user_tokens_per_s: float
    """For each request that is running."""
    speed_up: float
    """Over plain decoding."""
    running: float
    """Requests in a step. Under a floor, the rest wait."""
    accepted_length: float
    verified_per_round: float
    plain_share: float


@dataclass(frozen=True, kw_only=True)
class Simulated:
    simulated: bool = True
    assumptions: list[str]
    rows: list[Row]


def simulate(
    *,
    profile: Profile,
    source: object,
    concurrencies: Sequence[int],
    context: int,
    trace: Path | None,
    accepted_length: float | None,
    block_size: int | None,
    min_user_tokens_per_s: float | None,
) -> Simulated:
    """`source` names the profile."""
    options = Options.parse({"min_user_tokens_per_s": min_user_tokens_per_s})
    workload, about_workload = _workload(profile, trace, accepted_length, block_size)
    if trace is None:
        workload = replace(workload, tree_surplus={nodes: guessed_surplus(nodes) for nodes in TREE_NODES})
    cost, rows = profile.cost.with_assumed_draft(), []
    for concurrency in concurrencies:
        progress(f"Simulating concurrency {concurrency}")
        scene = _simulation.Scene(cost=cost, workload=workload, concurrency=concurrency, context=context)
        steps = _simulation.compare(scene, options)
        rows += [
            Row(
                policy=policy,
                concurrency=concurrency,
                tokens_per_s=step.tokens_per_s,
                user_tokens_per_s=step.tokens_per_s / step.requests,
                speed_up=step.tokens_per_s / steps["plain"].tokens_per_s,
                running=step.requests,
                accepted_length=step.tokens / step.requests,
                verified_per_round=step.verified / step.requests,
                plain_share=step.plain,
            )
            for policy, step in steps.items()
        ]
    most_tokens = max(concurrencies) * (workload.block_size + 1)
    about_auto = (
        f"auto learns from nothing, on step times with {_simulation.TIMING_NOISE:.0%} noise; "
        f"its first {_simulation.WARM_UP_STEPS} steps are not counted. No prefill is simulated."
    )
    return Simulated(
        assumptions=[
            *_about_costs(profile, source, context, most_tokens),
            about_workload,
            _about_trees(workload, trace),
            about_auto,
        ],
        rows=rows,
    )


def _workload(
    profile: Profile, trace: Path | None, accepted_length: float | None, block_size: int | None
) -> tuple[Workload, str]:
    if trace is not None:
        if accepted_length or block_size:
            raise InputError("a trace has its own accepted length and block size: leave out those flags, or --trace")
        recording = load_recording(trace)
        drafted, plain, workload = recording.drafted, recording.plain_after, recorded(recording)
        copies = f" Copies were looked for in {len(recording.matched)} rounds; only auto and the oracle use them."
        return replace(workload, tree_surplus=recording.tree_surplus), (
            f"Text: {len(drafted)} rounds with a draft and {plain.sum():.0f} plain ones, of {trace}. "
            f"Whole blocks of {workload.block_size} "
            f"would give an accepted length of {workload.accepted_length:.2f}." + copies * bool(workload.copy_size)
        )
    block_size = block_size or profile.block_size or PAPER_BLOCK_SIZE
    if accepted_length is not None:
        workload, source = synthetic(accepted_length, block_size), "as given"
    else:  # the same chances, in a block of another length
        workload = synthetic(PAPER_ACCEPTED_LENGTH, block_size, measured_over=PAPER_BLOCK_SIZE)
        source = "at the paper's acceptance rates for Qwen3-4B, which your drafter may not reach"
    return workload, (
        f"Text: synthetic, {source}. Whole blocks of {block_size} give an accepted length of "
        f"{workload.accepted_length:.2f}."
    )


def _about_trees(workload: Workload, trace: Path | None) -> str:
    if not workload.tree_surplus:
        return "Trees: the trace has no round with one, so none is simulated. Only SGLang verifies trees."
    added = " and ".join(f"{tokens:.2f} tokens with {nodes} nodes" for nodes, tokens in workload.tree_surplus.items())
    return (
        f"Trees, which only SGLang verifies: {'in the trace one added' if trace else 'one is assumed to add'} {added} "
        "to a round. Only the tree rows and auto-trees use them."
    )


def _about_costs(profile: Profile, path: object, context: int, most_tokens: int) -> list[str]:
    cost, kind = profile.cost, "a model and not a measurement" if profile.modelled else ""
    about = [f"Costs: {path} ({'; '.join(filter(None, [profile.origin, kind])) or 'origin not stated'})."]
    if not cost.prices_drafts:
        about.append(
            "The table has no draft cost. Its times are taken to include the draft pass, and that pass to take "
            f"{tuning.GUESSED_DRAFT_SHARE:.0%} of its smallest step, which plain decoding saves."
        )
    has_context = cost.kv_seconds_per_token or cost.draft_kv_seconds_per_token
    about.append(f"Each request has {context} tokens of context." if has_context else "The table has no context term.")
    if most_tokens > cost.verify.at[-1]:
        about.append(f"The table ends at {cost.verify.at[-1]:g} tokens a step. Past that, cost follows its last slope.")
    return about
