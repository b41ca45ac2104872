"""Two ranks on real Gloo groups, each in a thread: through work that fails on one of them, and in lockstep."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
import torch
from torch.distributed import HashStore, ProcessGroupGloo

from dspark_plugin.runtime.device import Lockstep, RankFailure, _ranks, together
from dspark_plugin.runtime.planning import Planner, SharedStep, StepLimits
from dspark_plugin.scheduler import Abilities, Controller, Drafting, Options
from dspark_plugin.scheduler.confidence import Calibration
from dspark_plugin.scheduler.cost import Timing
from tests.planning import batch_of


def on_two_ranks(run):
    store = HashStore()

    def as_rank(rank):
        options = ProcessGroupGloo._Options()
        options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=20)
        groups.append(group := ProcessGroupGloo(store, rank, 2, options))
        return run(group)

    groups = []  # a group that is freed hangs up on its peer
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(as_rank, range(2)))


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_on_one_rank_is_raised_on_both_and_they_go_on_in_step(failing):
    def run(group):
        with pytest.raises(RankFailure) as failure:
            together(lambda: 1 / (group.rank() != failing), group)
        total = torch.ones(1)
        together(lambda: group.allreduce([total]).wait(), group)
        return "ZeroDivisionError" in str(failure.value), together(total.item, group)

    assert on_two_ranks(run) == [(rank == failing, 2) for rank in range(2)]


@pytest.mark.parametrize(
    "collective",
    [lambda group: group.barrier(), lambda group: group.allreduce([torch.tensor(0)])],
    ids=["barrier", "all_reduce"],
)
def test_a_rank_that_leaves_the_other_in_a_collective_exits_and_is_not_taken_for_a_part_of_it(collective, monkeypatch):
    monkeypatch.setattr(_ranks, "_PATIENCE", timedelta(seconds=0.2))
    passed = []

    def run(group):
        def work():
            if group.rank():
                raise MemoryError
            passed.append(collective(group).wait())

        with pytest.raises(SystemExit):
            together(work, group)

    on_two_ranks(run)
    assert passed == []


ONE_LENGTH = Abilities(block_size=7, ragged=False, lengths=(0, 1, 3, 7), drafting=Drafting.AT_START, copy_size=7)
WHOLE_BLOCK = SharedStep(0, 7, draft=True)


def steps_taken(wishes, abilities=(ONE_LENGTH, ONE_LENGTH)):
    """On each rank. `wishes` has both ranks' for each step."""

    def run(group):
        lockstep, taken = Lockstep(abilities[group.rank()], group, starts_plain=False), []
        for pair in [*wishes, *[(None, None)] * 2]:
            lockstep.advance()
            taken.append(lockstep.step)
            lockstep.ask_for(pair[group.rank()])
        group.barrier().wait()
        return taken

    return on_two_ranks(run)


def test_ranks_follow_the_fullest_two_steps_later():
    random = np.random.default_rng(0)

    def wish():
        requests, length = int(random.choice([0, 1, 1, 3, 900])), int(random.choice(ONE_LENGTH.lengths))
        return SharedStep(requests, length, draft=random.random() < 0.5) if requests else None

    wishes, wanted = [(wish(), wish()) for _ in range(200)], [WHOLE_BLOCK] * 2
    for pair in wishes:
        wanted.append(max(filter(None, reversed(pair)), key=lambda own: own.requests, default=wanted[-1]))
    assert steps_taken(wishes) == [wanted, wanted]


@pytest.mark.parametrize("other", [None, replace(ONE_LENGTH, lengths=(1, 3, 7))], ids=["whole blocks", "no plain step"])
def test_ranks_with_other_lengths_keep_to_whole_blocks(other):
    first, second = steps_taken([(SharedStep(4, 0, draft=False), None)] * 3, (ONE_LENGTH, other))
    assert (set(first), set(second)) == ({WHOLE_BLOCK}, {other and WHOLE_BLOCK})


@pytest.mark.parametrize(("length", "draft"), [(0, False), (3, False), (3, True), (7, True)])
@pytest.mark.parametrize("fails", [False, True])
def test_a_planner_takes_the_shared_length_whatever_its_controller_does(length, draft, fails, monkeypatch):
    options = Options.parse({"budget_fraction": 0.15})
    controller = Controller(options=options, calibration=Calibration.identity(7), cost=None, abilities=ONE_LENGTH)
    if fails:
        monkeypatch.setattr(controller, "plan", None)
    planner = Planner(ONE_LENGTH, controller)
    step = planner.plan(batch_of("abcd"), StepLimits(shared=SharedStep(4, length, draft)))
    assert (step.slots, step.plan.budget, step.plan.draft) == ((length,) * 4, 4 * length, length > 0)
    assert step.wish == SharedStep(4, 7 if fails else 1, draft=True)
    assert step.sample.timing is Timing.DECODE
    assert planner.plan(batch_of("abcd"), StepLimits(shared=SharedStep(9, length, draft))).sample.timing is Timing.OTHER
