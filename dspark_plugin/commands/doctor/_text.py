"""The doctor's report as text."""

import shlex
import textwrap
from typing import Any

from dspark_plugin.support.reports import as_text


def report_text(report: dict[str, Any]) -> str:
    parts = []
    if drafter := report["drafter"]:
        parts.append(
            f"Drafter: {drafter['dialect']} dialect, blocks of {drafter['block_size']}, taps "
            f"{list(drafter['target_layer_ids'])}, head {drafter['head']} of rank {drafter['markov_rank']}"
        )
    if acceptance := report["acceptance"]:
        parts.append(_acceptance(acceptance))
    if serving := report["serving"]:
        parts.append(_serving(serving))
    for finding in report["findings"]:
        cause, *log = f"{finding['severity'].upper()} ({finding['check']}): {finding['cause']}.".splitlines()
        lines = [_wrapped(cause, ""), *(f"    {line}" for line in log), _wrapped(finding["fix"] + ".", "  Fix: ")]
        parts.append("\n".join(lines))
    faults = sum(finding["severity"] == "fault" for finding in report["findings"])
    untested = any(finding["check"] in ("skipped", "inconclusive") for finding in report["findings"])
    verdict = f"{faults or 'No'} fault{'s' * (faults > 1)} found{', but not everything was checked' * untested}."
    return "\n\n".join([*parts, verdict])


def _wrapped(text: str, start: str) -> str:
    return textwrap.fill(
        text, 110, initial_indent=start, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def _acceptance(found: dict[str, Any]) -> str:
    lines = [f"Measured, greedy, over {found['anchors']} blocks: accepted length {found['accepted_length']:.2f}"]
    rows: list[list[object]] = [["position", *range(1, len(found["survival"]) + 1)]]
    rows += [
        [key.replace("_", " "), *found[key]] for key in ("conditional", "survival", "predicted_survival") if found[key]
    ]
    lines.append(textwrap.indent(as_text(rows), "  "))
    lines += [f"  with {name}: {length:.2f}" for name, length in list(found["variants"].items())[1:]]
    windows = found["by_context"]
    rows = [["context up to", "rounds", "accepted length", *(f"with window {name}" for name in list(windows)[1:])]]
    for row in windows["off"]:
        lengths = (
            {each["up_to"]: each["accepted_length"] for each in own}.get(row["up_to"]) for own in windows.values()
        )
        rows.append([row["up_to"], row["rounds"], *lengths])
    lines.append(textwrap.indent(as_text(rows), "  "))
    return "\n".join(lines)


def _serving(found: dict[str, Any]) -> str:
    lines = [", ".join(f"{name} {release}" for name, release in found["versions"].items()) + f", on {found['device']}"]
    lines.append(f"Arguments: {shlex.join(found['arguments'])}")
    lines += [_wrapped(found["startup_line"], "")] if found["startup_line"] else []
    rows: list[list[object]] = [
        ["", "steps", "replayed", "drafts", "verified", "accepted", "equal answers", "near-ties"]
    ]
    for drill in found["drills"]:
        keys = "name", "steps", "replayed_steps", "proposed_tokens", "verified_tokens", "accepted_tokens"
        equal = f"{drill['answers'] - drill['near_ties'] - drill['wrong_answers']} of {drill['answers']}"
        rows.append([*(drill[key] for key in keys), equal, drill["near_ties"]])
    return "\n".join(lines + ["", as_text(rows)] * bool(found["drills"]))
