"""The scheduler's pure functions on a made-up batch. It needs no engine."""

from dspark_plugin.scheduler import allocate, early_stop, survival

confidences = [
    [0.95, 0.90, 0.90, 0.80],  # code: most of the block will survive
    [0.70, 0.60, 0.50, 0.50],
    [0.30, 0.40, 0.30, 0.20],  # chat: little of it will
]
survivals = survival(confidences)

print("a budget of 6 drafts:", allocate(survivals, 6))
print("Algorithm 1, at 10 ms a step and 1 ms a token:", early_stop(survivals, lambda tokens: 1000 / (10 + tokens)))
