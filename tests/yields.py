"""One source's yields, fed with confidences alone."""

import numpy as np

from dspark_plugin.scheduler import survival
from dspark_plugin.scheduler._forecast import Forecast, as_blocks
from dspark_plugin.scheduler.sources._yields import Yields


class Unlabelled(Yields):
    def __init__(self, block_size):
        super().__init__(np.ones(block_size))

    def learn(self, ids, contexts, confidences):
        self.step += 1
        self.add(ids, contexts, as_blocks(survival(self.shifted(ids, contexts, confidences, None))))

    def forecast(self, ids, contexts):
        return Forecast.of(self.expect(ids, contexts), self._slots, ragged=True)

    def mean_of(self, request, context):
        """Of its own rounds, before a forecast discounts them for luck."""
        return self._means[self._rows_of([request], [context])[0], 0]
