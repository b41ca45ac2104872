"""A tiny DeepSeek-V4 and its fused drafter, in SGLang's own classes, on a declared GPU.

Its layers and their attention metadata need the GPU's compiled kernels, so they never run. What lies around them does.
"""

from array import array
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from dspark_plugin.cpu._triton import prepare_interpreter
from dspark_plugin.scheduler._controller import Controller
from tests.deepseek_v4 import BLOCK_SIZE, CONFIG, DRAFTER_LAYERS
from tests.sglang_engine import spies
from tests.sglang_engine.declared_gpu import NO_TRITON
from tests.sglang_engine.test_matrix import launcher

DATA_PARALLEL = "--tp-size=2 --attn-dp-size=2 --enable-dp-lm-head"


@pytest.fixture(scope="module", params=["H100", "B200"])
def launch(request):
    with launcher(request.param) as function:
        yield lambda flags, env, then=None: function("DeepSeek-V4", flags, env, then)


def check_weights_and_hooks(scheduler):
    worker, saved = scheduler.draft_worker, load_file(f"{scheduler.server_args.model_path}/model.safetensors")
    drafter, last = worker.draft_model, f"mtp.{DRAFTER_LAYERS - 1}"
    assert type(drafter).__name__ == "DeepseekV4ForCausalLMDSpark"
    assert type(worker.model_runner.model).__name__ == "DeepseekV4ForCausalLM"
    assert (worker.gamma, len(drafter.stages)) == (BLOCK_SIZE, DRAFTER_LAYERS)
    for name in ("confidence_head.proj.weight", "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"):
        assert torch.equal(drafter.get_parameter(name).float(), saved[f"{last}.{name}"].float())
    assert torch.equal(drafter.lm_head.weight, saved["head.weight"])
    assert worker._verify_planner.dspark is scheduler.dspark.worker_side is not None


@pytest.mark.parametrize("flags", ["", DATA_PARALLEL], ids=["one GPU", "data parallelism"])
def test_it_starts_with_ragged_graphs_and_its_own_weights(launch, flags):
    (stock, _), (ours, log) = launch(flags, {"DSPARK_PLUGIN": "off"}), launch(flags, {}, check_weights_and_hooks)
    assert (stock.stage, ours.stage) == ("started", "examined"), log[-3000:]
    assert (ours.back_end, ours.mode, ours.graphs) == ("dsv4", "ragged", stock.graphs)
    assert "confidences from the drafter" in log


@pytest.mark.parametrize("option", ["policy=plain", "max-p99-step-ms=50"])
def test_ranks_that_step_together_refuse_an_option_that_needs_plain_steps(launch, option):
    cell, log = launch(f"{DATA_PARALLEL} --speculative-dspark-{option}", {})
    assert cell.stage == "arguments"
    assert f"--speculative-dspark-{option.partition('=')[0]} cannot be honoured: this launch drafts in every" in log


def leave_out_the_layers(worker, passes):
    """Each model's layers give noise. The drafter's heads are its own."""
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput

    width, streams, taps = CONFIG["hidden_size"], CONFIG["hc_mult"], len(CONFIG["dspark_target_layer_ids"])

    def target(input_ids, positions, batch, **_):
        verifies = batch.forward_mode.is_target_verify()
        passes.extend([len(input_ids)] * verifies)
        return LogitsProcessorOutput(
            next_token_logits=torch.randn(len(input_ids) if verifies else batch.batch_size, CONFIG["vocab_size"]),
            hidden_states=torch.randn(len(input_ids), taps * width).bfloat16(),
        )

    def drafter(input_ids, *args, **kwargs):
        states = torch.randn(len(input_ids), streams, width).bfloat16()
        return LogitsProcessorOutput(next_token_logits=None, hidden_states=states)

    worker.model_runner.model.forward, worker.draft_model.forward = target, drafter
    for backend in worker.spec_v2_attn_backends:
        backend.init_forward_metadata = backend._snapshot_prefill_shared_reads = lambda batch: None
    worker.draft_model.write_target_hidden_kv = lambda **_: None
    worker.draft_model.stages[-1].norm.forward = worker.draft_model.stages[-1].norm.forward_native


def check_steps(scheduler):
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.sampling.sampling_params import SamplingParams

    passes, outcomes, requests = [], [], []
    leave_out_the_layers(scheduler.draft_worker, passes)
    NO_TRITON.stop()
    prepare_interpreter()
    spies.plain_every_third_step()
    Controller.observe = lambda controller, outcome: outcomes.append(outcome)
    for number in range(4):
        (params := SamplingParams(temperature=0, max_new_tokens=7, ignore_eos=True)).normalize(None)
        requests.append(
            Req(str(number), "", array("q", range(5, 12 + number)), params, vocab_size=CONFIG["vocab_size"])
        )
        scheduler._add_request_to_queue(requests[-1])
    with (
        mock.patch.object(scheduler, "on_idle", side_effect=InterruptedError),
        mock.patch.object(type(scheduler.output_streamer), "stream_output"),
        pytest.raises(InterruptedError),
    ):
        scheduler.event_loop_normal()
    assert [len(request.output_ids) for request in requests] == [7] * 4
    assert passes[:3] == [4, 4 + 10, 4 + 10]
    assert [int(outcome.verify_lens.sum()) for outcome in outcomes[:3]] == [0, 10, 10]
    assert outcomes[1].confidence_logits.shape == (4, BLOCK_SIZE)
    assert outcomes[1].confidence_logits.std() > 0


def test_plain_and_trimmed_steps_pass_through_its_heads(launch):
    flags = "--speculative-dspark-budget-fraction=0.5 --disable-decode-cuda-graph --disable-overlap-schedule"
    cell, log = launch(flags, {}, check_steps)
    assert cell.stage == "examined", log[-3000:]
