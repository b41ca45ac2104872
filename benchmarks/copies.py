"""Traffic that repeats its own context, against stock DSpark and the engines' own n-gram and suffix methods.

The rivals' lengths suit a CPU, where a step of 16 tokens costs far more than one of 8.
It exits 1 if a target is missed.
"""

import sys
from functools import partial

from benchmarks.loads import NO_COPY, Load, main

_edits = partial(Load, "edits", domains=["edit"], new_tokens=128, parts={"edit": slice(12)})
_mix = partial(
    Load, "quoting", domains=["edit", "rag", "math", "code"], new_tokens=128, parts={"edit": slice(12, None)}
)
_ON_EDITS = {"": 2.0, "stock-ngram": 0.95, "stock-suffix": 0.95}

LOADS = (
    _edits(1, ["stock", "stock-ngram-7", "stock-suffix-7", "stock-ngram-15"], least=_ON_EDITS),
    _mix(1, ["stock", "stock-ngram-3", "stock-suffix-3", "stock-ngram-7"], least={"": 1.25}),
    _mix(8, ["stock-2", "stock-ngram-3", "stock-ngram-1"], least={"": 1.15}),
    # Where little repeats, looking for copies must cost nothing.
    Load("chat", 1, [NO_COPY], ["chat"]),
    *(Load("mixed", users, [NO_COPY]) for users in (1, 8, 16)),
)

if __name__ == "__main__":
    sys.exit(main(LOADS, __doc__))
