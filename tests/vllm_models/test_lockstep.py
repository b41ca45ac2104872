"""Two data-parallel ranks of a target with experts, which take each step together and agree on its length."""

from collections import Counter
from contextlib import contextmanager

import pytest

from dspark_plugin.support import CONTROL_ROUTE
from tests.families import checks
from tests.families.data import FAMILIES, rows_of
from tests.vllm_engine.test_server import complete_all, serve

MODELS = FAMILIES / "qwen3_moe"
RANKS = "--data-parallel-size=2", "--max-model-len=256", "--max-num-seqs=4"
ONE_LENGTH = "--enable-return-routed-experts"


@pytest.mark.parametrize("method", ["dspark", "copy"])
def test_ranks_take_the_same_lengths_in_their_graphs(method, tmp_path):
    spec = {"method": method, "speculator_options": checks.gpu_like(tmp_path)}
    spec |= {"model": str(MODELS / "drafter")} if method == "dspark" else {}
    with serve(MODELS / "target", spec, *RANKS, ONE_LENGTH) as server:

        @contextmanager
        def counted():
            added, before = Counter(), server.counters()
            yield added
            for name, count in (server.counters() - before).items():
                added[name.removeprefix("dspark_").removesuffix("_total")] = count

        def generate(prompts, tokens):
            return complete_all(server, [{"prompt_ids": prompt} for prompt in prompts], tokens)

        own = checks.Served(
            generate, lambda changes: server.post(CONTROL_ROUTE, changes), counted, rows_of("qwen3_moe")
        )
        assert server.log().count("one verify length") == 2
        checks.check_ranks_in_lockstep(own, has_drafter=method == "dspark")
        for changes in (
            {"policy": "plain"},
            {"policy": "auto"},
        ):  # the idle rank must not take the other out of its graphs
            own.steer(changes)
            count = own.answer(own.rows[-1:])
            assert count["replayed_steps"] == count["steps"] > 0
