"""From two readings of a server's metrics to words."""

import math
import textwrap
import time
from collections import Counter, defaultdict
from typing import Any

from dspark_plugin.commands.steering._fleet import PROBES, require_one_server
from dspark_plugin.support import InputError
from dspark_plugin.support.reports import as_text
from dspark_plugin.support.servers import Http, counters_of

_WATCH_SECONDS = 2
_MOSTLY = 0.9
_LEAST_GAIN, _GOOD_ACCEPTANCE = 1.03, 0.5
_ALARMS = {
    "acceptance": "almost none of the drafter's tokens are accepted. Run `dspark doctor` on the drafter",
    "nan": "the drafter gives NaN. Serve in bfloat16, or check its weights with `dspark doctor`",
    "latency": "steps that draft take longer than max_p99_step_ms. Admit fewer requests, or raise the limit",
    "calibration": "the drafter's confidence is far from what is accepted. Policy auto corrects that from traffic",
}


def status(http: Http) -> list[dict[str, Any]]:
    """One report for each engine, which is a data-parallel rank."""
    probes = [_by_engine(http, "dspark_info") for _ in range(PROBES - 2)]
    before = _by_engine(http)
    require_one_server(http, [_identity(each) for each in (*probes, before)])
    if not before:
        raise InputError(
            f"{http.url} has no metrics of the plugin. Launch it with DSpark under the plugin; in SGLang add "
            "--enable-metrics, and in vLLM leave out --disable-log-stats"
        )
    time.sleep(_WATCH_SECONDS)
    require_one_server(http, [_identity(before), _identity(now := _by_engine(http))])
    return [{"url": http.url} | report(before.get(engine, []), samples) for engine, samples in sorted(now.items())]


def _identity(engines: dict[str, list[Any]]) -> frozenset[str]:
    return frozenset(each.labels["server"] for own in engines.values() for each in own if "server" in each.labels)


def _by_engine(http: Http, prefix: str = "dspark_") -> dict[str, list[Any]]:
    engines = defaultdict(list)
    for sample in http.metrics(prefix):
        engines[sample.labels.get("engine", "")].append(sample)
    return engines


def report(before: list[Any], now: list[Any]) -> dict[str, Any]:
    def gauges(name: str, label: str) -> dict[str, float | None]:
        found = (each for each in now if each.name == f"dspark_{name}")
        return {each.labels.get(label, ""): None if math.isnan(each.value) else each.value for each in found}

    info = next((each.labels for each in now if each.name == "dspark_info" and each.value), now[0].labels)
    total = counters_of(now)
    busy = bool((recent := total - counters_of(before))["dspark_rounds_total"])
    found = {
        **{label: info.get(label) for label in ("engine", "model_name", "version", "mode", "policy", "check")},
        "turned_off": [*filter(None, info.get("turned_off", "").split(","))],
        "options": gauges("option", "option"),
        "busy": busy,
        **_figures(recent if busy else total),
        "estimated_speedup": gauges("estimated_speedup", "").get(""),
        "estimated_speedup_error": gauges("estimated_speedup_error", "").get(""),
        "alarms": [cause for cause, raised in gauges("alarm", "cause").items() if raised],
        "fallback": bool(gauges("fallback", "").get("")),
        "errors": total["dspark_controller_errors_total"],
        "recent_errors": recent["dspark_controller_errors_total"],
    }
    for name in ("drafter_swaps", "drafter_rollbacks", "drafter_on_trial"):
        found[name] = None if (count := gauges(name, "").get("")) is None else int(count)
    reached, accepted = (gauges(f"position_{name}_total", "position").get("1") for name in ("reached", "accepted"))
    return found | {"why": _why(found), "next": _next_steps(found, (accepted or 0) / reached if reached else None)}


def _figures(counts: Counter[str]) -> dict[str, Any]:
    names = "rounds", "plain_rounds", "verified_tokens", "accepted_tokens", "copied_accepted_tokens"
    rounds, plain, verified, accepted, copied = (counts[f"dspark_{name}_total"] for name in names)
    trees, by_trees, by_chains = (
        counts[f"dspark_tree_{name}_total"] for name in ("rounds", "accepted_tokens", "chain_tokens")
    )
    return {
        "rounds": rounds,
        "drafted_share": 1 - plain / rounds if rounds else None,
        "verified_per_round": verified / rounds if rounds else None,
        "tokens_per_round": 1 + accepted / rounds if rounds else None,
        "copied_share": copied / accepted if accepted else None,
        "tree_share": trees / rounds if rounds else None,
        "tree_gain": (trees + by_trees) / (trees + by_chains) if trees else None,
    }


def _why(found: dict[str, Any]) -> str:
    policy, drafted = found["policy"], found["drafted_share"]
    if not policy:
        return "It verifies whole blocks as the stock engine does. Its start-up line says what keeps it to that."
    if policy == "plain":
        return "It decodes plainly, because its policy is plain."
    if policy == "fixed":
        share = found["options"].get("budget_fraction") or 1
        return f"It verifies {share:.0%} of all drafts, because its policy is fixed."
    if policy == "cap-accept":
        return "It verifies whole blocks and accepts only what it would have chosen, because its policy is cap-accept."
    if found["fallback"]:
        return "It has stopped the drafter because of an alarm, and probes it now and then until that has passed."
    if not found["busy"]:
        return "It is idle. Under load it will verify those drafts that pay for their time."
    if drafted < 1 - _MOSTLY:
        return "It decodes plainly, because at this load and on this text drafts would cost more time than they save."
    if drafted < _MOSTLY:
        return "It drafts for some requests and steps, because for the others that would cost more time than it saves."
    return "It drafts, because at this load and on this text drafts save more time than they cost."


def _next_steps(found: dict[str, Any], first_drafts_accepted: float | None) -> list[str]:
    """What to try, if drafts do not pay under a policy that looks for those that do."""
    seldom_drafts = found["rounds"] and found["drafted_share"] < 1 - _MOSTLY
    gains_nothing = (found["estimated_speedup"] or math.inf) < _LEAST_GAIN
    if found["policy"] == "fixed" and gains_nothing:
        return ["Let it choose what to verify, with policy auto."]
    if found["policy"] != "auto" or not (seldom_drafts or gains_nothing):
        return []
    steps = ["Set the option copy to true."] * (found["options"].get("copy") == 0)
    if first_drafts_accepted is not None and first_drafts_accepted >= _GOOD_ACCEPTANCE:
        return [
            *steps,
            f"{first_drafts_accepted:.0%} of first drafts are accepted, so the load is the cause: a full GPU has no "
            "time to spare for drafts. Add a replica, or admit fewer requests with the option min_user_tokens_per_s.",
        ]
    return [
        *steps,
        "Few drafts are accepted. Check the drafter with `dspark doctor`, and fit it to this traffic with "
        "`dspark train --init` on your request log.",
        "Or serve with copies alone, which frees the drafter's memory: method copy in vLLM, or COPY in SGLang.",
    ]


def _estimate(speed_up: float, error: float | None) -> str:
    said = f"It estimates that recent traffic ran {speed_up:.2f} times as fast as with no drafts"
    if error is None:
        return f"{said}."
    said += f", give or take {error:.2f}."
    if abs(speed_up - 1) <= error:
        return f"{said} So it cannot tell whether drafts gain or lose."
    return said + " SLOWER: this traffic would be faster with no speculation." * (speed_up < 1)


def status_text(engines: list[dict[str, Any]]) -> str:
    return "\n\n".join("\n".join(textwrap.fill(line, 110) for line in _lines(engine)) for engine in engines)


def fleet_text(engines: list[dict[str, Any]]) -> str:
    """A row for each engine of each replica, and then what is wrong with any."""
    columns = {"replica": "url", "engine": "engine", "policy": "policy", "busy": "busy", "rounds": "rounds"}
    columns |= {"with drafts": "drafted_share", "tokens a round": "tokens_per_round", "speed-up": "estimated_speedup"}
    if any(each["drafter_swaps"] for each in engines):
        columns |= {"swaps": "drafter_swaps", "rollbacks": "drafter_rollbacks"}
    shown = (each | {"busy": "yes" if each["busy"] else "no"} for each in engines)
    rows = [[each[key] for key in columns.values()] for each in shown]
    notes = (textwrap.fill(f"{each['url']}: {line}", 110) for each in engines for line in _needs_attention(each))
    return "\n".join([as_text([[*columns], *rows]), *notes])


def _lines(found: dict[str, Any]) -> list[str]:
    options = found["options"]
    head = f"Engine {found['engine']} serves {found['model_name']} with dspark-plugin {found['version']}"
    lines = [f"{head}, in mode {found['mode']}" + f", under policy {found['policy']}" * bool(found["policy"]) + "."]
    lines.append(found["why"])
    if found["rounds"]:
        when = f"In the last {_WATCH_SECONDS} s" if found["busy"] else "Since it started"
        lines.append(
            f"{when}, {found['drafted_share']:.0%} "
            f"of {found['rounds']:,} rounds had drafts. A round verified {found['verified_per_round']:.1f} drafts and "
            f"gave {found['tokens_per_round']:.2f} tokens."
            + (f" {found['copied_share']:.0%} of accepted drafts were copies." if found["copied_share"] else "")
        )
    if found["tree_gain"]:
        lines.append(
            f"{found['tree_share']:.0%} of those rounds verified a tree, which gave {found['tree_gain']:.2f} times "
            "the tokens of a chain."
        )
    if found["estimated_speedup"] and found["policy"] != "plain":
        lines.append(_estimate(found["estimated_speedup"], found["estimated_speedup_error"]))
    if found["policy"] == "auto":
        limits = [
            f"{name} is {options[name]:g}" for name in ("min_user_tokens_per_s", "max_p99_step_ms") if options.get(name)
        ]
        limits += [f"{name} is false" for name in ("copy", "tree") if options.get(name) == 0]
        lines += [f"Its option {limit}." for limit in limits]
    lines += ["It records a trace."] * bool(options.get("trace"))
    if swaps := found["drafter_swaps"]:
        trial = " The last is still on trial." * bool(found["drafter_on_trial"])
        lines.append(f"Drafters swapped in: {swaps}. Rolled back for doing worse: {found['drafter_rollbacks']}.{trial}")
    can_change = "`dspark set` can change its options." if options.get("control") else "A change needs a restart."
    return [*lines, *_needs_attention(found), can_change]


def _needs_attention(found: dict[str, Any]) -> list[str]:
    lines = [f"TO TRY: {step}" for step in found["next"]]
    if found["turned_off"]:
        kinds = ", ".join(found["turned_off"])
        lines.append(f"TURNED OFF: these steps failed the check at start: {kinds}. Its log says how. Please report it.")
    lines += ["Its check at start could not run, and its start-up line says why."] * (found["check"] == "not run")
    lines += [f"ALARM ({cause}): {_ALARMS.get(cause, 'see its log')}." for cause in found["alarms"]]
    lines += [f"ERRORS: the plugin has met {found['errors']:,}, and its log has the first."] * bool(found["errors"])
    return lines
