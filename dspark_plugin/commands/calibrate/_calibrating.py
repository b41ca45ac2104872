"""`dspark calibrate`: fit on half of the rounds, and judge on the other half."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from dspark_plugin.commands.calibrate._fit import METHODS, scores_by_position
from dspark_plugin.runtime.monitoring import Scores
from dspark_plugin.scheduler.confidence import Calibration, Trace
from dspark_plugin.support import InputError
from dspark_plugin.support.reports import Chart, Heading, page

FEWEST_ROUNDS = 100
SCORES = ("ece", "auc", "brier")
_RUN = 48  # rounds that stay together, since neighbours share their text
_FEWEST_TO_DRAW = 10  # labels in a bin


@dataclass(frozen=True)
class Fitted:
    calibrations: dict[str, Calibration]
    """Under `before`, and by method."""
    held_out: dict[str, list[Scores]]
    rounds: dict[str, int]

    def mean(self, name: str, score: str) -> float | None:
        """Over the positions, by their labels."""
        known = [each for each in self.held_out[name] if getattr(each, score) is not None]
        values, labels = [getattr(each, score) for each in known], [each.labels for each in known]
        return float(np.average(values, weights=labels)) if known else None

    def content(self, method: str) -> dict[str, Any]:
        report = {
            name: {
                **calibration.model_dump(),
                **{score: self.mean(name, score) for score in SCORES},
                "positions": list(map(dataclasses.asdict, self.held_out[name])),
            }
            for name, calibration in self.calibrations.items()
        }
        return {
            "method": method,
            "rounds": self.rounds,
            "before": report.pop("before"),
            "after": report[method],
            "methods": report,
        }

    def rows(self) -> list[list[object]]:
        """Under a header: each score of each calibration, by position."""
        positions = range(1, len(self.held_out["before"]) + 1)
        rows: list[list[object]] = [["held out", "", *positions, "mean"]]
        for score, name in ((score, name) for score in SCORES for name in self.held_out):
            rows.append(
                [score.upper(), name, *(getattr(each, score) for each in self.held_out[name]), self.mean(name, score)]
            )
        return [*rows, ["labels", "", *(each.labels for each in self.held_out["before"]), ""]]

    def html(self, origin: str) -> str:
        def diagram(slot: int) -> Chart:
            curves = {
                name: [(x, y) for x, y, labels in scores[slot].reliability if labels >= _FEWEST_TO_DRAW]
                for name, scores in self.held_out.items()
            }
            return Chart(f"Position {slot + 1}", "predicted survival", curves | {"ideal": [(0, 0), (1, 1)]}, top=1)

        diagrams = [diagram(slot) for slot in range(len(self.held_out["before"]))]
        return page("DSpark calibration", [origin, self.rows(), Heading("Reliability, held out"), *diagrams])


def calibrate(rounds: Trace) -> Fitted:
    rounds = rounds.select(rounds.verify_lens > 0)
    if len(rounds) < FEWEST_ROUNDS:
        raise InputError(
            f"{len(rounds)} rounds are too few to calibrate on. Give {FEWEST_ROUNDS} at least, and better 10,000"
        )
    # Which of each two runs is held out is drawn, lest the prompts repeat with the same period.
    runs = np.arange(len(rounds)) // min(_RUN, len(rounds) // 20)
    is_held_out = (runs + np.random.default_rng(0).integers(2, size=len(runs))[runs // 2]) % 2 == 1
    fitted_on, held_out = rounds.select(~is_held_out), rounds.select(is_held_out)
    calibrations = {"before": Calibration.identity(rounds.logits.shape[1])}
    calibrations |= {method: fit(fitted_on) for method, fit in METHODS.items()}
    scores = {name: scores_by_position(held_out, calibration) for name, calibration in calibrations.items()}
    return Fitted(calibrations, scores, {"fitted": len(fitted_on), "held_out": len(held_out)})
