"""The paper's two-token case, simulated: Algorithm 1 keeps the target's 0.70, and hindsight gives 0.85."""

import random

import numpy as np

from dspark_plugin.scheduler import early_stop, survival

TARGET, DRAFTER = {"A": 0.7, "B": 0.3}, {"A": 0.5, "B": 0.5}
STEPS_PER_SECOND = {1: 1.0, 2: 0.5, 3: 0.45}  # by the tokens in a step
SECOND_CONFIDENCE = {"A": 0.9, "B": 0.0}  # it reads the first draft, as a Markov head does
SAMPLES, rng = 20_000, random.Random(0)


def with_hindsight(survivals):
    return np.argmax([(1 + survivals[0, :length].sum()) * STEPS_PER_SECOND[1 + length] for length in range(3)])


def first_token(schedule):
    [draft] = rng.choices(list(DRAFTER), DRAFTER.values())
    if not schedule(survival([[0.8, SECOND_CONFIDENCE[draft]]])):
        return rng.choices(list(TARGET), TARGET.values())[0]
    return draft if rng.random() < TARGET[draft] / DRAFTER[draft] else "A"  # only A is left after a rejection


for name, schedule in {
    "no speculation": lambda survivals: 0,
    "whole blocks": lambda survivals: 2,
    "Algorithm 1": lambda survivals: early_stop(survivals, STEPS_PER_SECOND.get)[0],
    "a search with hindsight": with_hindsight,
}.items():
    print(f"{name}: A in {sum(first_token(schedule) == 'A' for _ in range(SAMPLES)) / SAMPLES:.3f} of draws")
