"""The chances of a tree's nodes. Each is the chance that the target's token is that node's, if it reached the parent.

The drafter and the copy each have an opinion of a node. One logistic regression for each way in which they can agree
turns the two into a chance, so that nodes from both sources compete on one scale.
"""

import enum

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler.confidence._trace import Kind

MOST_NODES = 31
"""The nodes of the largest tree, not counting the anchor at its root."""
ORIGIN, DRAFT_LOGIT, COPY_LOGIT, PARENT, SURVIVAL, ACCEPTED = range(NODE_NOTES := 6)
"""The columns of the notes on a node. A parent of 0 is the anchor, and the first node is 1."""


class Origin(enum.IntEnum):
    NONE = -1
    """Padding, in a tree that ran out of candidates."""
    DRAFT = 0
    DRAFT_BESIDE_COPY = 1
    """The copy has another token in this place."""
    BOTH = 2
    COPY_BESIDE_DRAFTS = 3
    """It is not among the drafter's likeliest tokens. The drafter's logit is then that of its best one."""
    COPY = 4
    """The drafter was not asked about this place."""


_FIRST_WEIGHTS = np.array([[1, 0, 0.3], [1, -0.5, 0], [0.7, 0.7, 1.2], [-0.3, 1, -1.2], [0, 1, -0.3]])
"""By origin: those of the drafter's logit and the copy's, and a bias."""


class NodeCalibration:
    """It takes one step of Newton's method for each batch of labels."""

    def __init__(self) -> None:
        self.weights = np.tile(_FIRST_WEIGHTS, (len(Kind), 1, 1)).astype(np.float32)
        """[kinds, origins, 3]. It is replaced, never changed in place."""
        self._precision = np.zeros((self.weights[..., 0].size, 3, 3))

    def learn(self, nodes: NDArray[np.float32], kinds: NDArray[np.integer]) -> None:
        """From [rounds, verified nodes, `NODE_NOTES`]. A node has a label only if the target reached its parent."""
        was_reached = np.pad(nodes[..., ACCEPTED] > 0, ((0, 0), (1, 0)), constant_values=True)
        has_label = np.take_along_axis(was_reached, nodes[..., PARENT].astype(np.intp), axis=1)
        rounds, places = (has_label & (nodes[..., ORIGIN] != Origin.NONE)).nonzero()
        labelled, weights = nodes[rounds, places].astype(np.float64), self.weights.reshape(-1, 3)
        cells = kinds[rounds] * len(_FIRST_WEIGHTS) + labelled[:, ORIGIN].astype(np.intp)
        features = np.column_stack([labelled[:, DRAFT_LOGIT], labelled[:, COPY_LOGIT], np.ones(len(cells))])
        chances, in_cell = expit((features * weights[cells]).sum(axis=1)), np.eye(len(weights))[cells]
        slopes = in_cell.T @ (features * (labelled[:, ACCEPTED] - chances)[:, None])
        self._precision *= np.exp(-in_cell.sum(axis=0) / tuning.NODE_LABEL_MEMORY)[:, None, None]
        self._precision += np.einsum("nc,ni,nj->cij", in_cell * (chances * (1 - chances))[:, None], features, features)
        steps = np.linalg.solve(self._precision + tuning.NODE_PRIOR_LABELS * np.eye(3), slopes[..., None])[..., 0]
        steps /= np.maximum(np.abs(steps).max(axis=1, keepdims=True), 1)  # Newton's step overshoots from far off
        self.weights = (weights + steps).reshape(self.weights.shape).astype(np.float32)
