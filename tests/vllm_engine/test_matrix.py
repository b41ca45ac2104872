"""Every common launch on every common GPU, as far as vLLM's own code goes without running a kernel."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from dspark_plugin.scheduler.confidence import COPY_SIZE
from tests import deepseek_v4
from tests.matrix import DEVICES, FOUR_BITS, FP8, SET_UPS, Cell, check_row
from tests.support import CLEAN_ENV, PAIRS, PRIVATE_ENV, ROOT, with_config, write_json
from tests.vllm_engine.engines import speculation

TARGET = PAIRS / "qwen3/target"
MORE_SET_UPS = "data and expert parallelism", "trimming turned off", "DeepSeek-V4"


def launches(folder):
    """The shapes are the tiny pair's, but for those by which a back end is chosen."""
    heads = {"head_dim": 128, "num_attention_heads": 8, "num_key_value_heads": 2}
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    experts |= {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    latent = {"kv_lora_rank": 512, "q_lora_rank": 128, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    latent |= {"v_head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 16, "first_k_dense_replace": 4}
    latent |= {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
    moe = with_config(TARGET, folder / "moe", **heads, **experts)
    drafter = with_config(PAIRS / "qwen3/drafter-markov", folder / "drafter", **heads)
    usual = {
        "model": with_config(TARGET, folder / "dense", **heads),
        "speculative_config": speculation(model=drafter),
        "load_format": "dummy",
    }
    changes = {
        "default flags": {},
        "LoRA": {"enable_lora": True},
        "tensor parallelism": {"tensor_parallel_size": 2},
        "pipeline parallelism": {"pipeline_parallel_size": 2},
        "data parallelism": {"data_parallel_size": 2},
        "routed experts": {"model": moe, "enable_return_routed_experts": True},
        "MLA target": {"model": with_config(TARGET, folder / "mla", **latent)},
        "small graph limit": {"max_cudagraph_capture_size": 32},
        "FP8 weights": {"model": with_config(TARGET, folder / "fp8", **heads, quantization_config=FP8)},
        "4-bit weights": {"model": with_config(TARGET, folder / "awq", **heads, quantization_config=FOUR_BITS)},
        "FP8 KV cache": {"kv_cache_dtype": "fp8"},
        "drafter window": {
            "speculative_config": speculation(model=with_config(Path(drafter), folder / "short", trained_length=64))
        },
        "data and expert parallelism": {"model": moe, "data_parallel_size": 2, "enable_expert_parallel": True},
        "trimming turned off": {"speculative_config": speculation(model=drafter, enable_adaptive_verification=False)},
        "DeepSeek-V4": {
            "model": deepseek_v4.tiny_checkpoint(folder / "v4"),
            "speculative_config": {"method": "dspark", "num_speculative_tokens": deepseek_v4.BLOCK_SIZE},
            "kv_cache_dtype": "fp8",
            "load_format": "auto",
        },
    }
    return {name: usual | changes[name] for name in (*SET_UPS, *MORE_SET_UPS)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("matrix")


@pytest.fixture(scope="module")
def found(folder):
    """By device and set-up: the launch with the plugin off, and with it on."""
    path = write_json(folder / "launches.json", launches(folder))
    # vLLM's extensions link to the driver. Any library serves under its name, since they never call it here.
    libm = next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libm." in line)
    (folder / "libcuda.so.1").symlink_to(libm)
    env = CLEAN_ENV | PRIVATE_ENV | {"LD_LIBRARY_PATH": str(folder), "XDG_CACHE_HOME": str(folder)}
    results = {}
    for device in DEVICES:
        command = [sys.executable, "-m", "tests.vllm_engine.declared", device, path]
        result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        (folder / f"{device}.log").write_text(result.stderr)
        assert result.returncode == 0, result.stderr[-3000:]
        results[device] = json.loads(result.stdout.splitlines()[-1])
    return results


@pytest.mark.parametrize("set_up", [*SET_UPS, *MORE_SET_UPS])
def test_each_launch_gets_as_far_as_stocks_in_the_expected_mode(set_up, found):
    check_row("vllm", set_up, {device: [Cell(*each["cell"]) for each in found[device][set_up]] for device in DEVICES})


@pytest.mark.parametrize("set_up", SET_UPS)
def test_stock_passes_every_stage_so_that_none_hides_a_fault_of_ours(set_up, found):
    assert {Cell(*found[device][set_up][0]["cell"]).stage for device in DEVICES} == {"engine core"}


def pairs_in(mode, found):
    pairs = [pair for row in found.values() for pair in row.values() if Cell(*pair[1]["cell"]).mode == mode]
    assert pairs
    return pairs


def test_one_length_keeps_stocks_graphs_and_adds_no_more_than_as_many(found):
    for stock, ours in pairs_in("one length", found):
        assert all(graph in ours["graphs"] for graph in stock["graphs"])
        for_copies = [tuple(graph) for graph in ours["graphs"] if graph[1] == COPY_SIZE + 1]
        assert len(stock["graphs"]) < len(ours["graphs"]) - len(for_copies) <= 2 * len(stock["graphs"])
        assert len(set(for_copies)) <= 5
        most_tokens = max(tokens for *_, tokens in stock["graphs"])
        for width in {width for _, width, _ in ours["graphs"]} - {COPY_SIZE + 1} | {1}:
            most = max(requests for requests, own, _ in ours["graphs"] if own == width)
            assert most >= min(ours["max_requests"], most_tokens // width)


def test_ragged_graphs_hold_every_batch_that_stocks_do(found):
    for stock, ours in pairs_in("ragged", found):
        requests, _, tokens = max(stock["graphs"])
        assert any(own >= requests and own_tokens >= tokens for own, _, own_tokens in ours["graphs"])


def test_whole_blocks_are_the_stock_launch(found):
    assert all(ours["graphs"] == stock["graphs"] for stock, ours in pairs_in("whole blocks", found))


def test_the_start_up_line_advises_no_flag_that_might_not_suit_the_device(found):
    reasons = {ours["reason"] for row in found.values() for _, ours in row.values() if "reason" in ours}
    assert len(reasons) > 4
    assert [reason for reason in reasons if re.search(r"(?i)\b(set|pass|disable|choose|use a)\b", reason)] == []


def test_deepseek_v4s_own_drafter_is_loaded_and_hooked(found, folder):
    """Its kernels need a GPU, so no step runs."""
    _, ours = found["H100"]["DeepSeek-V4"]
    weights = load_file(folder / "v4/model.safetensors")["mtp.2.confidence_head.proj.weight"]
    assert Cell(*ours["cell"]).stage == "engine core"
    assert ours["drafter"] == {
        "class": "DSparkDeepseekV4ForCausalLM",
        "confidence_weights": weights.flatten().tolist(),
        "manager": "BudgetManager",
        "has_buffers": True,
    }
