"""Two ranks on real Gloo groups, each in a thread, through work that fails on one of them."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch.distributed import HashStore, ProcessGroupGloo

from dspark_plugin.runtime.device import RankFailure, _ranks, together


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
