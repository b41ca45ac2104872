"""Requests that leave the draft batch, upkeep that is put off, and a window. Drafts must stay what they were."""

import itertools
from collections import defaultdict
from types import SimpleNamespace

import pytest
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import compute_nixl_compatibility_hash
from vllm.v1.worker.gpu.sample.batch_shard import BatchSharder

from dspark_plugin.runtime.device import Backlog
from dspark_plugin.scheduler import Controller, Plan
from dspark_plugin.scheduler.cost import Timing
from tests.laws import SIGNIFICANCE, exact_law, skewed_prompt
from tests.sparing import plain_at_first, reference_rounds, resting_by_turns, whole_blocks, wrong_blocks
from tests.support import PAIRS, expected, with_config
from tests.vllm_engine.engines import EAGER, GREEDY, configure, counted, engine, speculation
from tests.vllm_engine.test_sampling import p_value
from vllm_ext.worker.starting import get_ready

ROWS = sorted(expected(), key=lambda row: -len(row["output_ids"]))[:4]
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]
# With async scheduling the host's context is a step behind.
SYNC = {"async_scheduling": False}


@pytest.fixture
def rounds(monkeypatch):
    """By request, the context and the accepted drafts of each round that had a block."""
    found, observe = defaultdict(list), Controller.observe

    def noted(controller, outcome):
        for request, proposed, *round_ in zip(
            outcome.ids, outcome.proposed, outcome.contexts, outcome.accepted, strict=True
        ):
            found[int(request.split("-")[0])] += [tuple(round_)] * bool(proposed)
        observe(controller, outcome)

    monkeypatch.setattr(Controller, "observe", noted)
    return found


@pytest.mark.every_release
@pytest.mark.parametrize("flags", [{}, SYNC], ids=["async", "sync"])
def test_resting_requests_leave_the_draft_pass_and_resume_with_their_context(flags, rounds, steep, monkeypatch):
    monkeypatch.setattr(Controller, "plan", resting_by_turns(drafts_ahead=True))
    with engine(speculation(options=steep), **flags) as vllm, counted() as count:
        manager, sizes = vllm.runner.speculator.query_cudagraph_manager, []
        replay = manager.run_fullgraph
        monkeypatch.setattr(manager, "run_fullgraph", lambda graph: (sizes.append(graph.num_reqs), replay(graph))[1])
        assert vllm.generate(PROMPTS) == OUTPUTS
    assert count["controller_errors"] == 0 < count["plain_rounds"] < count["rounds"]
    assert max(sizes[1:]) == 2
    monkeypatch.undo()  # the reference decoder has a controller too
    assert [wrong_blocks(rounds[at], row, at_least=3) for at, row in enumerate(ROWS)] == [0] * len(ROWS)


def test_sampled_requests_keep_the_law_beside_resting_ones(steep, monkeypatch):
    monkeypatch.setattr(Controller, "plan", resting_by_turns(drafts_ahead=True))
    with engine(speculation(options=steep), max_num_seqs=64) as vllm, counted() as count:
        assert p_value(vllm, skewed_prompt(), exact_law()) > SIGNIFICANCE
    assert count["plain_rounds"] > 0 < count["accepted_tokens"]


@pytest.mark.every_release
@pytest.mark.parametrize("loses_rows", [False, True], ids=["as it is", "control"])
def test_upkeep_that_is_put_off_leaves_no_hole_for_a_request_or_for_its_prefix(loses_rows, rounds, steep, monkeypatch):
    row, written = ROWS[0], []
    with engine(speculation(options=steep)) as vllm:
        backlog = vllm.runner.dspark.backlog
        assert isinstance(backlog, Backlog)
        write = backlog._write
        backlog._write = lambda *rows: (written.append(len(rows[0])), loses_rows or write(*rows))
        monkeypatch.setattr(Controller, "plan", plain_at_first())
        assert vllm.generate(PROMPTS[:1]) == OUTPUTS[:1]
        # The next request finds in the prefix cache what one wrote that never drafted.
        vllm.llm.reset_prefix_cache()
        monkeypatch.setattr(Controller, "plan", plain_at_first(10**9))
        vllm.generate(PROMPTS[:1], SamplingParams(temperature=0, max_tokens=36, ignore_eos=True))
        assert max(written) == 32
        monkeypatch.setattr(Controller, "plan", whole_blocks)
        with counted() as count:
            vllm.generate([row["prompt_ids"] + row["output_ids"][:36]], SamplingParams(temperature=0, max_tokens=30))
        assert count["vllm:prefix_cache_hits"] > len(row["prompt_ids"])
    assert [wrong_blocks(rounds[at], row, at_least=3) > 0 for at in (0, 2)] == [loses_rows] * 2


@pytest.mark.every_release
def test_no_upkeep_is_left_for_an_engine_that_is_paused_or_asleep(steep, monkeypatch):
    """On a GPU its memory is then unmapped, and a request that is aborted meanwhile still causes an empty step."""
    monkeypatch.setattr(Controller, "plan", plain_at_first(10**9))
    with engine(speculation(options=steep), **EAGER) as vllm:
        front, core, speculator, writes = vllm.llm.llm_engine, vllm.core, vllm.runner.speculator, []
        store = speculator._precompute_context_kv
        speculator._precompute_context_kv = lambda *rows: (writes.append(rows), store(*rows))[1]
        ways = [
            (lambda: core.sleep(1, mode="keep"), core.wake_up),
            (lambda: core.sleep(1, mode="abort"), core.wake_up),
            (lambda: core.pause_scheduler("keep", clear_cache=False), core.resume_scheduler),
            (lambda: core.collective_rpc("sleep"), lambda: core.collective_rpc("wake_up")),
        ]
        for number, (stop, resume) in enumerate(ways):
            front.add_request(str(number), {"prompt_token_ids": PROMPTS[0]}, GREEDY)
            for _ in range(8):
                front.step()
            writes.clear()
            stop()
            assert len(writes) == 1, "rows were waiting, and the drafter's cache has no hole"
            front.abort_request([str(number)])
            for _ in range(3):
                front.step()
            assert len(writes) == 1
            resume()
        assert vllm.generate(PROMPTS[:1]) == OUTPUTS[:1]


def test_no_request_rests_where_its_place_in_the_batch_names_the_rank_that_samples_it(steep):
    """A launch with `--enable-batch-sharded-sampling` needs a GPU. So vLLM's sharder is given to a lone worker."""
    with engine(speculation(options=steep), **EAGER) as vllm:
        assert vllm.core.collective_rpc(get_ready)[0].abilities.may_rest
        vllm.runner.batch_sharder = BatchSharder(
            max_num_reqs=8,
            max_num_logits_per_req=16,
            device=vllm.runner.device,
            adaptive_verification_enabled=True,
            draft_logits=None,
        )
        assert not vllm.core.collective_rpc(get_ready)[0].abilities.may_rest


def test_a_plain_step_is_not_charged_for_the_upkeep_of_the_drafts_before_it(steep, monkeypatch):
    now, timed, steps, observe = [0.0], [], itertools.count(), Controller.observe
    monkeypatch.setattr("dspark_plugin.runtime.device._clock.time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(Controller, "observe", lambda *args: (timed.extend(args[1].timed), observe(*args)))
    monkeypatch.setattr(Controller, "plan", lambda _, shape: Plan(budget=shape.max_drafts, draft=next(steps) % 4 == 0))
    with engine(speculation(options=steep), **EAGER) as vllm:
        speculator = vllm.runner.speculator
        store = speculator._store_hidden_states
        speculator._store_hidden_states = lambda *rows: (now.__setitem__(0, now[0] + 1), store(*rows))[1]
        assert vllm.generate(PROMPTS[:1]) == OUTPUTS[:1]
    decoding = [sample for sample in timed if sample.timing is Timing.DECODE]
    assert {(sample.drafted, sample.seconds) for sample in decoding} == {(0, 0), (1, 1)}


@pytest.mark.every_release
def test_a_window_gives_the_reference_decoders_rounds(plugin_log):
    wanted, without = (sum(map(len, reference_rounds(PROMPTS, draft_window=window))) for window in (16, "off"))
    assert wanted != without
    with engine(speculation(options={"policy": "fixed", "draft_window": 16})) as vllm, counted() as count:
        assert vllm.generate(PROMPTS) == OUTPUTS
    assert count["rounds"] == wanted
    assert any("The drafter's KV cache takes the room of" in message for message in plugin_log)


def test_a_window_takes_no_room_from_the_target(tmp_path):
    drafter = with_config(PAIRS / "qwen3/drafter-markov", tmp_path / "d", trained_length=48)

    def room(option, **more):
        with engine(speculation(model=drafter, options={"draft_window": option}), **more, **EAGER) as vllm:
            return vllm.core.vllm_config.cache_config.kv_cache_size_tokens

    assert room("off") == room("auto") != room(48, disable_hybrid_kv_cache_manager=False)
    kinds = ["sliding_attention", "full_attention"] * 2
    target = with_config(
        PAIRS / "qwen3/target", tmp_path / "t", use_sliding_window=True, sliding_window=6, layer_types=kinds
    )
    config = configure(speculation(model=drafter), model=target)
    assert not config.scheduler_config.disable_hybrid_kv_cache_manager
    assert not any(config.speculative_config.dspark_description.backbone.windows)


@pytest.mark.parametrize("flags", [{}, {"disable_hybrid_kv_cache_manager": True}], ids=["default", "no hybrid manager"])
def test_servers_that_can_exchange_kv_blocks_without_the_plugin_can_with_it(flags, tmp_path, monkeypatch):
    drafter = with_config(PAIRS / "qwen3/drafter-markov", tmp_path / "d", trained_length=48)

    def configured(**more):
        connector = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
        return configure(speculation(model=drafter, **more), kv_transfer_config=connector, **flags)

    servers = [configured(), configured(prefill_context_kv_only=True), configured(enable_adaptive_verification=False)]
    assert any(servers[0].speculative_config.dspark_description.backbone.windows) == bool(flags)
    monkeypatch.setenv("DSPARK_PLUGIN", "off")
    assert len({compute_nixl_compatibility_hash(config, "FLASH_ATTN") for config in (*servers, configured())}) == 1


@pytest.mark.parametrize(("option", "advice"), [("auto", "from the last 48 tokens"), ("off", "option draft_window")])
def test_past_the_trained_length_a_server_says_so_once(option, advice, tmp_path, plugin_log):
    drafter = with_config(PAIRS / "qwen3/drafter-markov", tmp_path / "d", trained_length=48)
    with engine(speculation(model=drafter, options={"draft_window": option})) as vllm:
        vllm.generate(PROMPTS[:1], SamplingParams(temperature=0, max_tokens=4))
        assert not [message for message in plugin_log if "trained for" in message]
        assert vllm.generate(PROMPTS) == OUTPUTS
    (said,) = [message for message in plugin_log if "trained for" in message]
    assert "passed 48 tokens" in said
    assert advice in said


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        ({}, ("probabilistic", 0.8, "block")),
        ({"rejection_sample_method": "standard"}, ("probabilistic", 0.8, "standard")),
        ({"draft_sample_method": "greedy"}, ("greedy", None, "standard")),
        ({"draft_sample_method": "probabilistic"}, ("probabilistic", None, "standard")),
        ({"use_local_argmax_reduction": True}, ("greedy", None, "standard")),
        ({"enable_adaptive_verification": False}, ("greedy", None, "standard")),
    ],
    ids=str,
)
def test_drafts_are_sampled_by_default_and_a_users_own_setting_wins(typed, wanted):
    spec = configure(speculation(**typed)).speculative_config
    assert (spec.draft_sample_method, spec.draft_temperature_scale, spec.rejection_sample_method) == wanted
