"""The chances of a copy, and the choice between a copy and the drafter's block.

A copy is what followed the longest earlier match of a request's last tokens, in its own text.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def copy_logits(matched: NDArray[np.integer], size: int) -> NDArray[np.float64]:
    """[rows, size], before calibration: a match of n tokens goes on with odds of n to 2. With no match there are none.

    A slot is reached only if those before it were right, and so have made the match longer.
    """
    with np.errstate(divide="ignore"):
        return np.log((matched[:, None] + np.arange(size)) / 2)


def prefers_copy(copies: Any, drafts: Any, price: float) -> Any:
    """[rows], from both sources' confidences, as NumPy arrays or tensors. A verified slot costs `price` of a token.

    The drafter's later confidences have read its sampled tokens, and a choice by those would bias the output. So its
    first stands for all of them.
    """

    def worth(confidences: Any) -> Any:
        return confidences[:, 0] + (confidences.cumprod(1)[:, 1:] - price).clip(min=0).sum(1)

    return worth(copies) > worth(drafts[:, :1] + 0 * drafts)
