"""`dspark eval`'s results as tables and as one page."""

from collections.abc import Iterator
from typing import Any

from dspark_plugin.support.reports import _html

Run = dict[str, Any]


def _groups(run: Run) -> dict[str, Run]:
    return {"all prompts": run, **run["domains"]}


def length_rows(report: dict[str, Any]) -> list[list[object]]:
    rows: list[list[object]] = [["drafter", "temperature", "domain", "rounds", "accepted length", "standard error"]]
    for run in report["runs"]:
        for domain, group in _groups(run).items():
            figures = (group[key] for key in ("rounds", "accepted_length", "standard_error"))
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


def time_rows(report: dict[str, Any]) -> list[list[object]]:
    rows: list[list[object]] = [["drafter", "temperature", *(f"{phase}, s" for phase in report["runs"][0]["seconds"])]]
    return rows + [[run["drafter"], f"{run['temperature']:g}", *run["seconds"].values()] for run in report["runs"]]


def html(report: dict[str, Any]) -> str:
    parts = [_html.paragraph(report["origin"]), *(_html.table(rows(report)) for rows in (length_rows, position_rows))]
    for temperature in dict.fromkeys(run["temperature"] for run in report["runs"]):
        runs = [run for run in report["runs"] if run["temperature"] == temperature]
        for domain in _groups(runs[0]):
            parts.append(_html.heading(f"Temperature {temperature:g}, {domain}"))
            parts += _charts({run["drafter"]: _groups(run)[domain] for run in runs})
    note = "In the reference decoder, which is written to be read: an engine spends its time otherwise."
    return _html.page(
        "DSpark evaluation", [*parts, _html.heading("Time"), _html.paragraph(note), _html.table(time_rows(report))]
    )


def _charts(drafters: dict[str, Run]) -> Iterator[str]:
    for key, title, across in (
        ("conditional_acceptance", "Conditional acceptance", "position"),
        ("survival", "Survival", "position"),
        ("distribution", "Share of rounds", "accepted length"),
    ):
        yield _html.chart(
            title, across, {name: list(enumerate(each[key], 1)) for name, each in drafters.items()}, top=1
        )
    for key, title in (("accepted_length", "Accepted length"), ("acceptance_rate", "Accepted, of those verified")):
        curves = {
            name: [(row["threshold"], row[key]) for row in each["threshold_sweep"]] for name, each in drafters.items()
        }
        yield _html.chart(title, "confidence threshold, replayed on the same blocks", curves)
