"""Every tuned value of the scheduler. `python -m benchmarks.sensitivity` halves and doubles each in turn."""

# Yield

REQUEST_MEMORY_STEPS = 50
"""How long a request's rounds count. Its text can change, and a shorter memory would mistake luck for that."""
PRIOR_ROUNDS = 1
"""What the traffic's yield counts for against a request's own. Requests differ about as much as their rounds do."""
PRIOR_SHIFT_LABELS = 1.0
"""The precision with which the head's error on one request is known beforehand, in log-odds."""
TRAFFIC_MEMORY_ROUNDS = 400
"""Enough rounds to span several requests."""
SURVIVAL_BINS = 16
"""How finely the slots of a batch are ranked when their yield is forecast."""
ROUNDS_PER_STEP = 32
"""The most that are looked at one by one, on average. A large batch brings more than there is to learn."""

# Exploration

TRIAL_SHARE = 0.007
"""The share of a server's time that trials may lose in the long run."""
TRIAL_DEBT_STEPS = 6
"""Trials may run ahead of that share. With each debt of this many steps, they are e times harder to justify."""
DOUBT_STEPS = 1.0
"""With no debt, the steps that it is worth losing to try what has never been tried."""
PLAIN_SAMPLES = 16
"""Until a plain step has run so often, it gets at least every second trial. They give the speed-up to 2.5%."""
STEPS_BETWEEN_TRIALS = 3
"""An engine has up to two steps in flight, and a trial should be heard from before the next."""

# Cost

CELLS_PER_OCTAVE = 4
"""Step sizes that are told apart within a factor of two. The knee of a GPU's curve is about that sharp."""
MAX_CELLS = 192
"""Bounds the memory, and the time of a fit."""
CELL_MEMORY_SAMPLES = 64
"""At 10% noise, these give a shape's time to 1%."""
COST_MEMORY_STEPS = 4000
"""After this long, a shape that has not run is in doubt again."""
OUTLIER = 1.35
"""A time that is off by this factor is more than noise."""
PACE_MEMORY_STEPS = 7
"""A slow spell of the machine must be noticed long before a cell's mean has moved."""
STIFFNESS = 0.15
"""What a bend in a curve costs the fit. It carries a slope over a gap in the samples, but flattens no real knee."""
GUESS_SAMPLES = 0.003
"""What each point of a guess counts for. It should decide only where nothing was measured."""
GUESSED_TOKEN_SHARE = 0.01
"""Of the smallest step, for each token. It is low, so that drafts get tried."""
GUESSED_DRAFT_SHARE = 0.15
"""Of the smallest step, for the draft pass. A published drafter has about that share of its target's layers."""
LONG_CONTEXT = 8192
"""Where a profile's price for context is read, so that short traffic does not erase it."""
MOST_PREFILL_SHARE = 0.2
"""Of a step's tokens. With more, its time says little about decoding."""

# Calibration

LABEL_MEMORY = 10_000
"""For each kind and position. These give a confidence to well under 1%."""
SCALE_PRIOR_LABELS = 4.0
"""The precision with which a scale is known beforehand. A head ranks slots well even where its level is off."""
BIAS_PRIOR_LABELS = 0.4
"""The same for a bias, which a few labels may move."""
LOGIT_LIMIT = 12.0
"""Beyond this a head says only that it is sure."""

# Change

SURE = 8.0
"""The log-likelihood ratio at which a change is believed. Chance reaches it once in tens of thousands of labels."""
CHANGE_LOG_ODDS = 1.6
"""The change in acceptance that is looked for: about five times the odds, or a fifth. Less is left to the averages."""
POOR_ACCEPTANCE = 0.15
"""Of first drafts. A weak drafter on hard text reaches this, and a broken one does not."""
SHARE_OF_USUAL = 0.35
"""Hard text can bring acceptance down to this share of the usual with nothing wrong."""
CLEAN_STEPS = 32
"""Without NaN, before that alarm clears. A request that overflows rests, and drafts only every few steps."""
SLOW_STEPS = 4
"""The fewest that show a rate over one in a hundred. As many fast ones in a row clear that alarm."""
