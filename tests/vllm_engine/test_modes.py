"""Which mode runs, decided against vLLM's real checks."""

import json
from pathlib import Path

import pytest
import torch
import vllm as vllm_package
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionMetadataBuilder
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionMetadataBuilder
from vllm.v1.kv_cache_interface import MambaSpec

from dspark_plugin.runtime.monitoring import Mode
from dspark_plugin.runtime.serving._graphs import wanted_widths
from dspark_plugin.scheduler._controller import Controller
from tests.support import PAIRS, expected, with_config
from tests.vllm_engine.engines import GREEDY, UNIFORM, configure, counted, engine, speculation
from vllm_ext.launch import _options
from vllm_ext.launch._options import launch_of
from vllm_ext.launch._targets import SPECIAL_MODELS
from vllm_ext.worker._graphs import captured

ROWS = expected()
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]
SAMPLING_MASK = {"return_sampling_mask": True, "logprobs_mode": "processed_logprobs"}


@pytest.mark.parametrize("asked", [{}, {"enable_adaptive_verification": True}], ids=["default", "asked"])
@pytest.mark.parametrize(
    ("feature", "reason"),
    [
        ({"enable_lora": True}, "LoRA"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        (SAMPLING_MASK, "sampling distribution replay"),
    ],
    ids=["lora", "pipeline", "sampling-mask"],
)
def test_a_feature_that_refuses_ragged_batches_gets_one_length(feature, reason, asked):
    config = configure(speculation(**asked), **feature)
    assert launch_of(config).mode is Mode.UNIFORM
    assert reason in launch_of(config).reason
    assert not config.speculative_config.enable_adaptive_verification


def test_an_unrelated_refusal_is_still_raised():
    with pytest.raises(ValueError, match="processed_logprobs"):
        configure(speculation(), return_sampling_mask=True)


def test_data_parallel_moe_shares_one_length_where_it_cannot_be_ragged(monkeypatch):
    monkeypatch.setattr("vllm.config.ModelConfig.is_moe", True)
    assert launch_of(configure(speculation(), data_parallel_size=2)).mode is Mode.RAGGED
    assert launch_of(configure(speculation(), data_parallel_size=2, **UNIFORM)).mode is Mode.UNIFORM
    monkeypatch.setattr("vllm.config.ParallelConfig.use_ubatching", True)
    monkeypatch.setattr("vllm.config.VllmConfig.__post_init__", lambda config: None)  # a CPU has no micro-batching
    assert launch_of(configure(speculation(), data_parallel_size=2)).mode is Mode.WHOLE


def test_a_real_lora_adapter_gives_what_it_gives_with_no_speculation(tmp_path, steep, plugin_log):
    generator = torch.Generator().manual_seed(0)
    layer = "base_model.model.model.layers.1.self_attn.o_proj"
    weights = {
        f"{layer}.lora_{part}.weight": 0.12 * torch.randn(shape, generator=generator)
        for part, shape in (("A", (8, 128)), ("B", (128, 8)))
    }
    save_file(weights, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 16, "target_modules": ["o_proj"]}))
    adapters = [LoRARequest("noise", 1, str(tmp_path)), None] * 6
    outputs = []
    for spec in (None, speculation(options=steep)):
        with engine(spec, enable_lora=True) as vllm, counted() as count:
            results = vllm.llm.generate([{"prompt_token_ids": ids} for ids in PROMPTS], GREEDY, lora_request=adapters)
        outputs.append([list(result.outputs[0].token_ids) for result in results])
    assert outputs[0] == outputs[1] != OUTPUTS
    assert 0 < count["verified_tokens"] < count["proposed_tokens"]
    [line] = plugin_log
    assert "one verify length for the whole batch, because" in line
    assert "LoRA" in line


def test_sampling_masks_come_back_for_every_token(steep):
    with engine(speculation(options=steep), **SAMPLING_MASK) as vllm, counted() as count:
        outputs = vllm.outputs(PROMPTS, SamplingParams(top_k=3, max_tokens=24, seed=1))
    assert 0 < count["verified_tokens"] < count["proposed_tokens"]
    for output in outputs:
        assert all(token in mask for token, mask in zip(output.token_ids, output.sampling_mask.token_ids, strict=True))


@pytest.mark.parametrize("asked", [{}, {"enable_adaptive_verification": True}], ids=["default", "asked"])
def test_a_back_end_that_plans_on_the_host_gets_one_length(asked, steep, plugin_log, monkeypatch):
    """As FlashInfer does on most GPUs. vLLM's selector would refuse it, and so would its manager."""

    def select_as_on_a_gpu(selected_backend, attn_selector_config, num_heads=None):
        if attn_selector_config.use_adaptive_verification:
            raise ValueError("device-cpu query lens mismatch not supported")
        return f"{TritonAttentionBackend.__module__}.TritonAttentionBackend"

    monkeypatch.setattr(current_platform, "get_attn_backend_cls", select_as_on_a_gpu)
    monkeypatch.setattr(TritonAttentionBackend, "supports_device_cpu_query_lens_mismatch", lambda: False)
    with engine(speculation(options=steep, **asked)) as vllm, counted() as count:
        assert vllm.generate(PROMPTS) == OUTPUTS
    assert "one verify length for the whole batch, because TritonAttentionBackend needs" in plugin_log[0]
    assert 0 < count["verified_tokens"] < count["proposed_tokens"]


@pytest.mark.parametrize(("eager", "mode"), [(False, Mode.UNIFORM), (True, Mode.RAGGED)], ids=["graphs", "eager"])
def test_a_back_end_whose_graphs_have_one_length_is_ragged_only_without_them(eager, mode, steep, monkeypatch):
    """As FlashAttention 2 is."""
    monkeypatch.setattr(TritonAttentionMetadataBuilder, "_cudagraph_support", AttentionCGSupport.UNIFORM_BATCH)
    with engine(speculation(options=steep), enforce_eager=eager) as vllm, counted() as count:
        assert vllm.launch.mode is mode
        vllm.core.vllm_config.__post_init__()  # as a server's engine core does, once the workers have found the mode
        assert vllm.generate(PROMPTS) == OUTPUTS
    assert 0 < count["verified_tokens"] < count["proposed_tokens"]
    assert (count["replayed_steps"] > 0.8 * count["steps"]) != eager


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({}, (0, 1, 3, 7, 15)),
        ({"copy": False}, (0, 1, 3, 7)),
        ({"budget_fraction": 0.7}, (5, 7)),
        ({"policy": "fixed"}, (7,)),
    ],
)
def test_one_length_has_graphs_for_the_lengths_that_its_policy_takes(options, lengths, steep, monkeypatch):
    taken, plan = set(), Controller.plan

    def noting(controller, shape):
        made = plan(controller, shape)
        taken.update([made.length] if shape.max_drafts else [])
        return made

    monkeypatch.setattr(Controller, "plan", noting)
    with engine(speculation(options=steep | {"learn": True} | options), **UNIFORM) as vllm:
        assert tuple(width - 1 for width in captured(vllm.runner).widths) == lengths
        assert vllm.generate(PROMPTS) == OUTPUTS
    assert taken
    assert taken <= set(lengths)


@pytest.mark.every_release
def test_mambas_builder_takes_the_graph_of_every_length(tmp_path):
    """With one length, which the tiny Nemotron-H does not take. So this goes only as far as the metadata."""
    hybrid = {"architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h"}
    target = with_config(PAIRS / "qwen3/target", tmp_path / "hybrid", **hybrid, layer_types=["mamba", "attention"] * 2)
    config = configure(speculation(), model=target, enable_prefix_caching=False, **UNIFORM)
    launch, requests = launch_of(config), 2
    assert launch.mode is Mode.UNIFORM
    cache = MambaSpec(block_size=256, shapes=((4, 4),), dtypes=(torch.float32,))
    builder = Mamba2AttentionMetadataBuilder(cache, ["mixer"], config, torch.device("cpu"))
    for width in (*wanted_widths(launch.settings.options, launch.block_size), launch.block_size + 1, 16):
        starts, lengths = torch.arange(requests + 1, dtype=torch.int32) * width, torch.full((requests,), width)
        batch = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=requests,
            num_actual_tokens=requests * width,
            max_query_len=width,
            max_seq_len=256,
            block_table_tensor=torch.ones(requests, 1 + launch.copy_size, dtype=torch.int32),
            slot_mapping=torch.zeros(requests * width, dtype=torch.int64),
            is_prefilling=torch.zeros(requests, dtype=torch.bool),
        )
        metadata = builder.build_for_cudagraph_capture(batch)
        assert (metadata.num_decodes, metadata.num_decode_tokens) == (requests, requests * width)
        assert metadata.query_start_loc_d.tolist() == starts.tolist()


@pytest.mark.parametrize(
    ("rule", "mode"),
    [
        ({"rejection_sample_method": "block"}, Mode.RAGGED),
        ({"rejection_sample_method": "fly", "fly_window_size": 2}, Mode.WHOLE),
        ({"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}, Mode.WHOLE),
    ],
    ids=["block", "fly", "synthetic"],
)
def test_blocks_are_cut_only_under_a_rule_of_rejection_that_is_exact(rule, mode):
    assert launch_of(configure(speculation(**rule))).mode is mode
    assert launch_of(configure(speculation(**rule, enable_adaptive_verification=True))).mode is Mode.RAGGED


def test_the_exact_rules_of_rejection_share_a_profile(plugin_log):
    for rule in ("standard", "block"):
        with engine(speculation(rejection_sample_method=rule), max_num_seqs=1):
            pass
    assert len({line.partition("learning into ")[2].partition(";")[0] for line in plugin_log}) == 1 < len(plugin_log)


def test_every_model_whose_kernels_read_the_flag_is_listed():
    models = Path(vllm_package.__file__).parent / "models"
    readers = {
        path.relative_to(models).parts[0]
        for path in models.rglob("*.py")
        if "enable_adaptive_verification" in path.read_text()
    }
    assert readers
    assert readers <= SPECIAL_MODELS


def test_such_a_model_is_scheduled_only_on_request(monkeypatch):
    spec = configure(speculation()).speculative_config
    assert _options.special_family(spec) is None
    monkeypatch.setattr(spec.target_model_config, "_architecture", "DeepseekV4ForCausalLM")
    assert _options.special_family(spec) == "deepseek_v4"

    monkeypatch.setattr(_options, "special_family", lambda spec: "minimax_m3")
    assert launch_of(configure(speculation())).mode is Mode.WHOLE
    assert launch_of(configure(speculation(enable_adaptive_verification=True))).mode is Mode.RAGGED
