"""The figures as text, as a page, and as JSON."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from dspark_plugin.commands.bench._figures import Figures, Row, Verdict
from dspark_plugin.commands.bench._intervals import CONFIDENCE
from dspark_plugin.commands.load import Cell
from dspark_plugin.support.reports import Chart, Heading, Part, as_text, cell, page

Table = list[Sequence[object]]


def _cell_of(row: Row | Verdict) -> Cell:
    return Cell(context=row.context, temperature=row.temperature, concurrency=row.concurrency)


@dataclass(frozen=True)
class BenchReport:
    setup: Mapping[str, Any]
    figures: Figures
    failed: Mapping[str, str]

    def content(self) -> dict[str, Any]:
        figures = self.figures
        return {
            **self.setup,
            "limits": asdict(figures.limits),
            "failed": self.failed,
            "rows": list(map(asdict, figures.rows)),
            "plugin": list(map(asdict, figures.verdicts)),
        }

    def text(self) -> str:
        tables = (f"{title}\n{as_text(table)}" for title, table in self._tables())
        return "\n\n".join(["\n".join(map(cell, self._about())), *tables])

    def html(self) -> str:
        parts: list[Part] = [*self._about(), *self._frontiers()]
        for title, table in self._tables():
            parts += [Heading(title), table]
        return page("dspark bench", parts)

    def _about(self) -> Iterator[str]:
        setup, limits = self.setup, self.figures.limits
        engine = f"{setup['engine']} {setup['engine_version']}"
        if setup["priced"]:
            yield f"Simulated, and not measured on a GPU: {engine} ran on a CPU, at the prices of {setup['hardware']}."
        else:
            yield f"Measured in {engine} on {setup['hardware'] or setup['device']}."
        source = f"drafter {setup['drafter']}" if setup["drafter"] else f"method {setup['method']}"
        yield f"Target {setup['target']}, {source}, at most {setup['max_new_tokens']} new tokens."
        how = "The arms ran in alternating slices." if setup["together"] else "Each arm was started afresh for each."
        repeats = f"{'at most ' * bool(setup['within'])}{setup['repeats']} repeats"
        how = "They show only how much the prompts differ." if setup["priced"] else how
        if setup["repeats"] > 1:
            yield f"In brackets are {CONFIDENCE:.0%} confidence intervals, from {repeats}. {how}"
        given = (
            f"{name} at most {ms:.0f} ms" for name, ms in (("TTFT", limits.ttft_ms), ("TPOT", limits.tpot_ms)) if ms
        )
        yield f"Goodput is the tokens a second of requests with {' and '.join(given)}."
        yield "The allowed speed-up is simulated, from the step costs and rounds of a rehearsal."
        yield from (f"{arm} did not finish: {cause}" for arm, cause in self.failed.items())

    def _tables(self) -> Iterator[tuple[str, Table]]:
        simulated = " (simulated)" * bool(self.setup["priced"])
        for at, group in groupby(self.figures.rows, _cell_of):
            rows = list(group)
            yield f"Speed at {at}{simulated}", _speed(rows)
            yield f"Latency and memory at {at}{simulated}", _latency(rows)
        verdicts: Table = [
            ("", "over plain", "estimated", "best other arm", "over that", "allowed", "share of allowed")
        ]
        for each in self.figures.verdicts:
            ratios = f"{each.speed_up:.2f}", each.estimated_speed_up, each.best_other, f"{each.over_best_other:.2f}"
            verdicts.append((_cell_of(each), *ratios, each.allowed_speed_up, each.share_of_allowed))
        yield f"The plugin{simulated}", verdicts

    def _frontiers(self) -> Iterator[Chart]:
        """Concurrency moves along each line."""
        for (context, temperature), rows in groupby(self.figures.rows, lambda row: (row.context, row.temperature)):
            curves: dict[str, list[tuple[float, float | None]]] = {}
            for row in rows:
                curves.setdefault(row.arm, []).append((row.user_tokens_per_s, row.tokens_per_s.value))
            title = f"Tokens a second in all, at temperature {temperature:g}" + f" and context {context}" * bool(
                context
            )
            yield Chart(title + " (simulated)" * bool(self.setup["priced"]), "tokens a second for each user", curves)


def _speed(rows: list[Row]) -> Table:
    domains = list(rows[0].speed_up_by_domain)
    table: Table = [("arm", "tokens/s", "over plain", *domains, "per user", "goodput", "accepted", "waste", "as plain")]
    for row in rows:
        ratios = f"{row.speed_up:.2f}", *(f"{row.speed_up_by_domain[domain]:.2f}" for domain in domains)
        rates = f"{row.user_tokens_per_s:.1f}", f"{row.goodput:.1f}"
        drafts = row.accepted_length, row.verify_waste, row.same_as_plain
        table.append((row.arm, f"{row.tokens_per_s:.1f}", *ratios, *rates, *drafts))
    return table


def _latency(rows: list[Row]) -> Table:
    table: Table = [("arm", "TTFT p50, ms", "p95", "p99", "TPOT p50, ms", "p95", "p99", "host MiB", "KV tokens")]
    for row in rows:
        times = (f"{ms:.1f}" for ms in (*row.ttft_ms.values(), *row.tpot_ms.values()))
        table.append((row.arm, *times, row.host_mib, row.kv_tokens))
    return table
