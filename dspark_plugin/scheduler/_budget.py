"""The production form: a global search for the budget, over gains that come from earlier rounds."""

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.cost._model import CostModel
from dspark_plugin.scheduler._step import StepShape


def best_budget(shape: StepShape, budgets: NDArray[np.integer], gains: NDArray[np.float64], cost: CostModel) -> int:
    """The index of the budget that gives the most tokens a second.

    `gains` holds each budget's expected accepted drafts. Every budget is tried, so a step in the cost
    curve cannot stall the search.
    """
    decode_tokens = shape.anchors + budgets
    seconds = cost.seconds(requests=shape.requests, tokens=decode_tokens, context_tokens=shape.context_tokens)
    rates = (shape.anchors + gains) / seconds
    if not shape.prefill_tokens:
        return int(rates.argmax())
    # A prefill takes its time whatever the budget. In the ratio it would make every draft look cheap, so
    # charge the time that drafts add to this step at what decoding alone would earn in it.
    seconds = cost.seconds(
        requests=shape.requests,
        tokens=decode_tokens + shape.prefill_tokens,
        context_tokens=shape.context_tokens,
    )
    return int((gains - rates.max() * seconds).argmax())
