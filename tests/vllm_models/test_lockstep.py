"""Two data-parallel ranks of a target with experts, which take each step together and agree on its length."""

from collections import Counter
from contextlib import contextmanager

import pytest

from dspark_plugin.support import CONTROL_ROUTE
from tests.families import checks
from tests.families.data import FAMILIES, rows_of
from tests.vllm_engine.test_server import WITH_TESTS, complete_all, serve

MODELS = FAMILIES / "deepseek_v3"  # its attention back end refuses ragged batches
RANKS = "--data-parallel-size=2", "--max-model-len=256", "--max-num-seqs=4", "--api-server-count=1"


@pytest.mark.parametrize("method", ["dspark", "copy"])
def test_ranks_take_the_same_lengths_in_their_graphs(method, tmp_path):
    spec = {"method": method, "speculator_options": checks.gpu_like(tmp_path)}
    spec |= {"model": str(MODELS / "drafter")} if method == "dspark" else {}
    with serve(MODELS / "target", spec, *RANKS, env=WITH_TESTS) as server:

        @contextmanager
        def counted():
            added, before = Counter(), server.counters()
            yield added
            for name, count in (server.counters() - before).items():
                added[name.removeprefix("dspark_").removesuffix("_total")] = count

        def generate(prompts, tokens):
            return complete_all(server, [{"prompt_ids": prompt} for prompt in prompts], tokens)

        own = checks.Served(
            generate, lambda changes: server.post(CONTROL_ROUTE, changes), counted, rows_of("deepseek_v3")
        )
        assert server.log().count("one verify length") == 2
        checks.check_ranks_in_lockstep(own, has_drafter=method == "dspark")
        for policy in ("plain", "auto"):  # the idle rank must not take the other out of its graphs
            own.steer({"policy": policy})
            count = own.answer(own.rows[-1:])
            assert count["replayed_steps"] == count["steps"] > 0
