"""The scheduler's tuned values. `python -m benchmarks.sensitivity` halves and doubles each in turn."""

# What a request's drafts are worth

REQUEST_MEMORY_STEPS = 50
"""How long a request's rounds count. Its text can change, and a shorter memory would mistake luck for such a change."""
FORGOTTEN_BELOW_ROUNDS = 0.02
"""A request whose rounds have faded to less than this has probably ended, and its row may be reused."""
PRIOR_ROUNDS = 1
"""What the traffic's yield counts for against a request's own. Requests differ about as much as their rounds do."""
PRIOR_SHIFT_LABELS = 1.0
"""The precision with which the head's error on one request is known beforehand, in log-odds."""
TRAFFIC_MEMORY_ROUNDS = 400
"""How many rounds the means of all traffic rest on. That is enough to span several requests."""
MAX_ROUNDS_STOOD_FOR = 50
"""In the traffic's means, one round of a resting request stands for those that it skipped, up to this many."""
OVERRUN_MEMORY_TOKENS = 4000
"""Over so many delivered tokens, the steps that requests run past their ends are counted."""
SURVIVAL_BINS = 16
"""How finely the slots of a batch are ranked when their yield is forecast."""

PREFILL_MEMORY_STEPS = 30
"""Over so many steps, it is counted how often prompts share a pass, and what padding they leave."""

REALISED_MEMORY_STEPS = 1000
"""Over so many steps, the gains that were forecast are compared with those that came."""
PRIOR_REALISED_TOKENS = 100
"""Forecasts count as having been right about so many tokens. A few unlucky copies then correct little."""
LESSONS_BEFORE_A_FORECAST_COUNTS = 4
"""The first forecasts rest on hope alone, and their errors say nothing of later ones."""
MAX_CORRECTIONS = (2.0, 1.1)
"""For lookups alone, and with the drafter. Its yields follow a real change too, which must not count twice."""

# Light passes

FEWEST_REQUESTS_FOR_SHORT_PASSES = 16
"""With fewer, a GPU only waits for the drafter's weights, and a slot costs next to nothing."""
MAX_SHORTLIST_LOSS = 0.015
"""The share of the accepted length that the shortlist may be estimated to lose, however much time it saves."""
GUESSED_SHORTLIST_SAVING = 0.25
"""Of a draft pass. The heads are nearly half of a published drafter's weights, and the shortlist reads a quarter."""
MAX_SHORTLIST_SAVING = 0.75
"""A shortlist reads a quarter of the heads, so it cannot save more."""

# Dormancy

STEPS_TO_FALL_DORMANT = 1000
"""On a GPU that is about ten seconds in which the drafter did not pay."""
STEPS_TO_WAKE = 16
"""In a row in which it would pay. One lucky review must not cost the prefix cache."""
MAX_STEPS_BETWEEN_PROBES = 16_000
"""A dormant drafter is tried on a request ever more seldom, down to once in a few minutes."""
UPKEEP_SHARE = 0.015
"""Of the target's work on a token. That is a published drafter's share of the weights that the token goes through."""
CACHED_TOKENS_IN_USE = 1_000_000
"""No more different tokens than this are taken to be in use in a prefix cache, however often they are hit."""

# How often the controller works

ROUNDS_PER_STEP = 32
"""On average, no more rounds than this are studied in a step. A large batch brings more than there is to learn."""
SECONDS_BETWEEN_REVIEWS = 0.04
"""Learning and pricing again take the host most of a millisecond, so between short steps they come this far apart."""
NEWS_SHARE_OF_TOKENS = 0.1
"""Runs of copies that change a step's expected tokens by this share are priced at once."""
MAX_STEPS_BETWEEN_REVIEWS = 12
"""The candidates are priced again after so many steps even with no news, since old evidence fades."""
OUTCOME_LAG_STEPS = 3
"""From the plan that chose a block to the outcome that reports it, in an engine that overlaps its steps."""
STEPS_BETWEEN_SEARCHES = 3
"""While no drafts are made, a lookup that has paid on such text is scored this often, to notice a run of copies."""
STEPS_BETWEEN_IDLE_SEARCHES = 16
"""A lookup that does not pay is scored only this often."""

# Exploration

TRIAL_SHARE = 0.007
"""The share of a server's time that trials may lose in the long run."""
TRIAL_DEBT_STEPS = 6
"""Trials may run ahead of that share. With each debt of this many steps, they are e times harder to justify."""
MAX_TRIAL_LOSS_STEPS = 6
"""No trial is expected to lose more, so that a badly wrong cost model cannot rule out the trial that would mend it."""
MAX_DEBT_BEFORE_AN_ALARM_STEPS = 17.5
"""While a drafter has never worked, debt beyond this is written off, so that trials can still confirm the fault."""
DOUBT_STEPS = 1.0
"""With no debt, the steps that it is worth losing to try what has never been tried."""
MAX_DOUBT = 50
"""A doubt is one over the rounds of evidence. This is that of a request with none."""
RESTING_LOSS_STEPS = 0.35
"""A request rests once the loss from drafting for it, times the rounds that show the loss, is over this."""
PLAIN_SAMPLES = 16
"""Until a plain step has run so often, it is tried whatever else is. They give the speed-up to 2.5%."""
PROMPT_PLAIN_SAMPLES = 8
"""So many of them get every second trial. The rest only refine the figure, and come at the pace of `TRIAL_SHARE`."""
USUAL_NOISE = 0.1
"""The values above are for step times that vary by this share. On a steadier machine, each time counts for several."""
MAX_SAMPLE_WORTH = 5
"""It never counts for more than so many, since a step's time also varies with what no cell tells apart."""
PRIOR_NOISE_SAMPLES = 2
"""The machine is taken to have the usual noise, as surely as if so many samples had shown it."""
STEPS_BETWEEN_TRIALS = 3
"""An engine has up to two steps in flight, and one trial's outcome should arrive before the next is chosen."""

# Cost

CELLS_PER_OCTAVE = 4
"""Step sizes that are told apart within a factor of two. The knee of a GPU's curve is about that sharp."""
DRAFTED_SHARE_CELLS = 4
"""Steps are told apart by the share of their requests that drafted, in this many classes."""
MAX_CELLS = 192
"""This bounds the memory, and the time of a fit."""
CELL_MEMORY_SAMPLES = 64
"""The samples in a cell's mean. At 10% noise, these give a shape's time to 1%."""
NOISE_MEMORY_SAMPLES = 64
"""The samples from which the noise in a step's time is estimated."""
LOOKUP_MEMORY_SAMPLES = 64
"""The samples in the mean time of a lookup."""
COST_MEMORY_STEPS = 4000
"""After this long, a shape that has not run is in doubt again."""
OUTLIER = 1.35
"""A time that is off by this factor is more than noise."""
PROFILE_MISFIT = 1.35
"""A profile is dropped if live times scatter around it by this factor, whatever their common level."""
PACE_MEMORY_STEPS = 7
"""A slow spell of the machine must be noticed long before a cell's mean has moved."""
PACE_SIGNIFICANCE = 8.0
"""The squared standard errors by which the pace must differ from 1 for half of the difference to count."""
SETTLED_CELL_SAMPLES = 7
"""Only a cell with more samples than this has a mean against which the pace can be read."""
STIFFNESS = 0.15
"""What a bend in a curve costs the fit. It carries a slope over a gap in the samples, but flattens no real knee."""
GUESS_SAMPLES = 0.003
"""What each point of a guess counts for. It should decide only where nothing was measured."""
TIE_BREAK_WEIGHT = 0.003
"""Where the samples cannot tell two terms apart, this gives the cost to the one that every step pays."""
GUESSED_TOKEN_SHARE = 0.01
"""Of the smallest step, for each token. It is low, so that drafts get tried."""
GUESSED_DRAFT_SHARE = 0.15
"""Of the smallest step, for the draft pass. A published drafter has about that share of its target's layers."""
LONG_CONTEXT = 8192
"""A profile's price for context is read at this length, so that short traffic does not erase it."""
MOST_PREFILL_SHARE = 0.2
"""If more of a step's tokens than this are prefill, its time says little about decoding."""

# Calibration

LABEL_MEMORY = 10_000
"""The labels that are remembered for each kind and position. These give a confidence to well under 1%."""
MAX_STEPS_BETWEEN_FITS = 100
"""A calibration is fitted at longer and longer intervals after a change, up to this one."""
CHANGE_TEST_ROUNDS = 32
"""Of each lesson's rounds, so many are tested for a change. More would only repeat the evidence."""
SCALE_PRIOR_LABELS = 4.0
"""The precision with which a scale is known beforehand. A head ranks slots well even where its level is off."""
BIAS_PRIOR_LABELS = 0.4
"""The same for a bias, which a few labels may move."""
LOGIT_LIMIT = 12.0
"""Beyond this logit, a head says only that it is sure."""
SCALE_LIMIT = 12.0
"""A learned scale stays within this factor of 1."""

# The watchdog

SURE = 8.0
"""The log-likelihood ratio at which a change is believed. Chance reaches it once in tens of thousands of labels."""
CHANGE_LOG_ODDS = 1.6
"""The change in acceptance that is looked for: about five times the odds, or a fifth. Less is left to the averages."""
USUAL_ACCEPTANCE_LABELS = 400
"""The usual acceptance rests on so many labels. With fewer, a drafter that does poorly may never have worked."""
POOR_ACCEPTANCE = 0.15
"""Of first drafts. A weak drafter on hard text reaches this, and a broken one does not."""
SHARE_OF_USUAL = 0.35
"""Hard text can bring acceptance down to this share of the usual with nothing wrong."""
CLEAN_STEPS = 32
"""The steps without NaN that clear its alarm. A request that overflows rests, and drafts only every few steps."""
SLOW_STEPS = 4
"""The fewest slow steps that show a rate over one in a hundred. As many fast ones in a row clear that alarm."""

# Trees
NODE_LABEL_MEMORY = 4000
"""For each origin of a node. Most labels are of unlikely siblings, and each of those says little."""
NODE_PRIOR_LABELS = 10
"""The weights that nodes start with are held as firmly as by this much information."""
GUESSED_TREE_SURPLUS = 0.12
"""Until a tree has been seen, each doubling of its nodes is expected to add so many tokens to a chain's round."""
PRIOR_TREE_ROUNDS = 8
TREE_MEMORY_STEPS = 2000
"""What trees were seen to add fades over so many steps, so a server that has left them tries one now and then."""
TREE_ROUNDS_PER_LESSON = 16

# A drafter that was swapped in
REQUESTS_ON_RECORD = 256
"""A new drafter is on trial for so many requests, and is compared with as many of the last one's."""
FEWEST_REQUESTS_TO_JUDGE = 8
FEWEST_DRAFTS_TO_JUDGE = 200
ERRORS_TO_GO_BACK = 3.0
"""Standard errors. The two are compared again and again, and two would undo many a good swap by chance."""
