"""`dspark eval`'s results as tables and as one page."""

from collections.abc import Iterator
from typing import Any

from dspark_plugin.support.reports import Chart, Heading, Part, as_text, page

Run = dict[str, Any]


def _groups(run: Run) -> dict[str, Run]:
    return {"all prompts": run, **run["domains"]}


def length_rows(report: dict[str, Any]) -> list[list[object]]:
    rows: list[list[object]] = [["drafter", "temperature", "domain", "rounds", "accepted length", "standard error"]]
    keys = ["rounds", "accepted_length", "standard_error"]
    if "copied_rounds" in report["runs"][0]:
        rows[0] += ["with copies", "copied rounds"]
        keys += ["accepted_length_with_copies", "copied_rounds"]
    rows[0] += [f"trees of {nodes}" for nodes in report["runs"][0].get("accepted_length_with_trees", ())]
    for run in report["runs"]:
        for domain, group in _groups(run).items():
            figures = *(group[key] for key in keys), *group.get("accepted_length_with_trees", {}).values()
            rows.append([run["drafter"], f"{run['temperature']:g}", domain, *figures])
    return rows


def position_rows(report: dict[str, Any]) -> list[list[object]]:
    longest = max(run["block_size"] for run in report["runs"])
    rows: list[list[object]] = [["drafter", "temperature", "by position", *range(1, longest + 1)]]
    for key in ("conditional_acceptance", "survival"):
        for run in report["runs"]:
            values = [*run[key], *[None] * (longest - run["block_size"])]
            rows.append([run["drafter"], f"{run['temperature']:g}", key.replace("_", " "), *values])
    return rows


def context_rows(report: dict[str, Any]) -> list[list[object]]:
    rows: list[list[object]] = [["drafter", "temperature", "context up to", "rounds", "accepted length"]]
    return rows + [
        [run["drafter"], f"{run['temperature']:g}", *row.values()]
        for run in report["runs"]
        for row in run["by_context"]
    ]


def time_rows(report: dict[str, Any]) -> list[list[object]]:
    rows: list[list[object]] = [["drafter", "temperature", *(f"{phase}, s" for phase in report["runs"][0]["seconds"])]]
    return rows + [[run["drafter"], f"{run['temperature']:g}", *run["seconds"].values()] for run in report["runs"]]


def report_text(report: dict[str, Any]) -> str:
    return "\n\n".join(
        [report["origin"], *(as_text(rows(report)) for rows in (length_rows, position_rows, context_rows, time_rows))]
    )


def report_page(report: dict[str, Any]) -> str:
    parts: list[Part] = [report["origin"], length_rows(report), position_rows(report), context_rows(report)]
    for temperature in dict.fromkeys(run["temperature"] for run in report["runs"]):
        runs = [run for run in report["runs"] if run["temperature"] == temperature]
        for domain in _groups(runs[0]):
            parts.append(Heading(f"Temperature {temperature:g}, {domain}"))
            parts += _charts({run["drafter"]: _groups(run)[domain] for run in runs})
    note = "In the reference decoder, which is written to be read: an engine spends its time otherwise."
    return page("DSpark evaluation", [*parts, Heading("Time"), note, time_rows(report)])


def _charts(drafters: dict[str, Run]) -> Iterator[Chart]:
    for key, title, across in (
        ("conditional_acceptance", "Conditional acceptance", "position"),
        ("survival", "Survival", "position"),
        ("distribution", "Share of rounds", "accepted length"),
    ):
        yield Chart(title, across, {name: list(enumerate(each[key], 1)) for name, each in drafters.items()}, top=1)
    for key, title in (("accepted_length", "Accepted length"), ("acceptance_rate", "Accepted, of those verified")):
        curves = {
            name: [(row["threshold"], row[key]) for row in each["threshold_sweep"]] for name, each in drafters.items()
        }
        yield Chart(title, "confidence threshold, replayed on the same blocks", curves)
