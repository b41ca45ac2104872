"""The counters that every adapter exports, under the same names."""

import numpy as np

from dspark_plugin.scheduler._step import Outcome

COUNTERS = {
    "dspark_rounds_total": "Rounds: one request in one decode step.",
    "dspark_plain_rounds_total": "Rounds for which no draft ran.",
    "dspark_proposed_tokens_total": "Draft tokens that the drafter proposed.",
    "dspark_verified_tokens_total": "Draft tokens that went through the target.",
    "dspark_accepted_tokens_total": "Draft tokens that were accepted.",
    "dspark_controller_errors_total": "Errors in the controller. None of them fails a request.",
}


def increments(outcome: Outcome, *, controller_errors: int) -> dict[str, int]:
    """What one step adds to each counter."""
    return {
        "dspark_rounds_total": len(outcome.proposed),
        "dspark_plain_rounds_total": int(np.count_nonzero(outcome.proposed == 0)),
        "dspark_proposed_tokens_total": int(outcome.proposed.sum()),
        "dspark_verified_tokens_total": int(outcome.verify_lens.sum()),
        "dspark_accepted_tokens_total": int(outcome.accepted.sum()),
        "dspark_controller_errors_total": controller_errors,
    }
