"""The launch matrix: SGLang's real scheduler is started on each declared GPU, with the plugin and without."""

import functools
import json
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.deepseek_v4 import tiny_checkpoint
from tests.matrix import DEVICES, FOUR_BITS, FP8, SET_UPS, Cell, check_row
from tests.sglang_engine.servers import speculation
from tests.support import CLEAN_ENV, PAIRS, ROOT, with_config, write_json

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "norm_topk_prob": True}
# As changes to the reference target's config. Their weights are random.
TARGETS = {
    "dense": {},
    "FP8": {"quantization_config": FP8},
    "AWQ": {"quantization_config": FOUR_BITS},
    "MoE": {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": 4, **_EXPERTS},
    "MLA": {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "num_key_value_heads": 2,
        **{"kv_lora_rank": 512, "q_lora_rank": None, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
        **{"v_head_dim": 128, "n_routed_experts": 4, "first_k_dense_replace": 4, "moe_layer_freq": 1, **_EXPERTS},
    },
}
LAUNCHES = {
    "default flags": ("dense", ""),
    # The default kernels for LoRA cannot even be defined in Triton's interpreter. They have no part in the mode.
    "LoRA": ("dense", "--enable-lora --lora-backend=triton --max-lora-rank=8 --lora-target-modules q_proj"),
    "tensor parallelism": ("dense", "--tp-size=2"),
    "pipeline parallelism": ("dense", "--pp-size=2"),
    "data parallelism": ("MoE", "--tp-size=2 --attn-dp-size=2 --enable-dp-lm-head"),
    "routed experts": ("MoE", "--enable-return-routed-experts"),
    "MLA target": ("MLA", ""),
    "small graph limit": ("dense", "--cuda-graph-max-bs-decode=8"),
    "FP8 weights": ("FP8", "--speculative-draft-model-quantization=unquant"),
    "4-bit weights": ("AWQ", "--speculative-draft-model-quantization=unquant"),
    "FP8 KV cache": ("dense", "--kv-cache-dtype=fp8_e4m3"),
    "drafter window": ("short drafter", ""),
    "Triton": ("dense", "--attention-backend=triton"),
    "trtllm_mha": ("dense", "--attention-backend=trtllm_mha"),
    "FlashInfer": ("dense", "--attention-backend=flashinfer"),
    "MLA target on FlashInfer": ("MLA", "--attention-backend=flashinfer"),
}
# Prefill graphs run the model, and are none of the plugin's business.
SMALL = "--context-length=256", "--max-total-tokens=16384", "--disable-prefill-cuda-graph"
LONGER_CONTEXT = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}


@contextmanager
def launcher(device):
    """A function from a target, its flags and its environment to the launch's cell and log.

    Its `then` is called with the scheduler, in that one's process.
    """
    with tempfile.TemporaryDirectory() as name:
        models = {
            "DeepSeek-V4": [f"--model-path={tiny_checkpoint(Path(name, 'v4'))}", "--speculative-algorithm=DSPARK"]
        }
        for kind, keys in TARGETS.items():
            path = with_config(PAIRS / "qwen3/target", Path(name, kind), **keys)
            models[kind] = [f"--model-path={path}", "--load-format=dummy", *speculation()]
        short = with_config(PAIRS / "qwen3/drafter-markov", Path(name, "short"), trained_length=64)
        models["short drafter"] = [*models["dense"][:2], *speculation(short)]

        def launch(target, flags, env, then=None):
            folder = Path(tempfile.mkdtemp(dir=name))
            flags = [*models[target], *SMALL, *flags.split()]
            write_json(
                folder / "launch.json",
                {"flags": flags, "env": env, "then": then and f"{then.__module__}:{then.__name__}"},
            )
            print(folder, file=program.stdin, flush=True)
            assert f"{folder}\n" in program.stdout, "the program has stopped"
            return Cell(**json.loads((folder / "cell.json").read_text())), (folder / "log").read_text()

        env = CLEAN_ENV | {"TMPDIR": name, "XDG_CACHE_HOME": name, "SGLANG_HOST_IP": "127.0.0.1"}
        command, pipe = [sys.executable, "-m", "tests.sglang_engine.launches", device], subprocess.PIPE
        with subprocess.Popen(command, env=env, cwd=ROOT, stdin=pipe, stdout=pipe, text=True) as program:
            yield launch


@functools.cache
def tried_on(device):
    """By set-up and arm, each launch's cell and log."""
    found = {}
    with launcher(device) as launch:
        for set_up, (target, flags) in LAUNCHES.items():
            found[set_up, "stock"] = launch(target, flags, {"DSPARK_PLUGIN": "off"})
            _, log = found[set_up, "plugin"] = launch(target, flags, {})
            if advice := re.search(r"dspark-plugin \d.*--attention-backend (\w+)", log):
                found[set_up, "advised"] = launch(target, f"{flags} --attention-backend={advice[1]}", {})
        found["trtllm_mha", "forced"] = launch(*LAUNCHES["trtllm_mha"], {"SGLANG_RAGGED_VERIFY_MODE": "compact"})
    return found


@pytest.mark.parametrize("set_up", dict.fromkeys([*SET_UPS, *LAUNCHES]))
def test_each_launch_gets_as_far_as_stocks_and_keeps_its_graphs(set_up):
    cells = {device: [tried_on(device)[set_up, arm][0] for arm in ("stock", "plugin")] for device in DEVICES}
    for device, (stock, ours) in cells.items():
        stock_log, log = (tried_on(device)[set_up, arm][1] for arm in ("stock", "plugin"))
        if ours.stage == "started":
            assert stock.mode == "whole blocks"
            for_copies = 8 * ("copies of up to 15" in log)
            most = {"ragged": 2, "one length": 3.2}.get(ours.mode, 1) * stock.graphs + for_copies
            assert stock.graphs <= ours.graphs <= most
            assert re.findall(r"dspark-plugin \d\S*: (ragged|one|whole)", log) == ours.mode.split()[:1]
            assert "goes without steps" not in log
        else:  # SGLang's own refusal, and no failure of the declared device
            assert ours.stage == "nothing", log[-3000:]
            assert log.splitlines()[-1] == stock_log.splitlines()[-1]
            assert log.splitlines()[-1].startswith("ValueError")
    check_row("sglang", set_up, cells)


def test_the_back_end_that_the_start_up_line_advises_trims_on_that_device():
    advised = {
        (device, set_up): cell
        for device in DEVICES
        for (set_up, arm), (cell, _) in tried_on(device).items()
        if arm == "advised"
    }
    assert {(cell.stage, cell.mode) for cell in advised.values()} == {("started", "ragged")}
    assert {device: advised[device, "FlashInfer"].back_end for device, _ in advised} == {
        "A100": "fa3",
        "RTX 4090": "fa3",
        "H100": "fa3",
        "B200": "trtllm_mha",
    }
    assert advised["B200", "MLA target"].back_end == "trtllm_mla"


def bytes_in(*values):
    """Of the tensors among these, and in their containers."""
    storages, waiting = {}, list(values)
    while waiting:
        if isinstance(value := waiting.pop(), torch.Tensor):
            storages[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        elif isinstance(value, dict | list | tuple):
            waiting += value.values() if isinstance(value, dict) else value
        elif type(value).__name__ == "VerifyMask":
            waiting.append(value.buffer)
    return sum(storages.values())


def print_memory_of_widths(scheduler):
    from sglang.kernels.ops.attention.verify_splitkv import VerifySplitKV
    from sglang.srt.arg_groups.model_override_base import resolved_view

    from sglang_ext.launch._attention_memory import attention_bytes

    runner, args = scheduler.tp_worker.model_runner, resolved_view(scheduler.server_args)
    model, shared = runner.model_config, list(vars(runner.attn_backend).values())
    for tokens, width in runner.dspark.items():
        # Triton's buffers for its lean kernel are small beside what is reserved for each graph.
        own = [value for name, value in vars(width.attention).items() if "lean" not in name]
        if args.attention_backend == "triton":  # the kernel makes this in its first run
            shape = model.num_attention_heads, model.num_key_value_heads, model.head_dim, model.v_head_dim
            own.append(vars(VerifySplitKV(runner.req_to_token_pool.size, *shape, tokens, "cpu", n_splits=16)))
        taken = bytes_in(own, shared) - bytes_in(shared)
        print(f"share of the reserve: {taken / attention_bytes(args, model, tokens, width.graphs.max_bs)}", flush=True)


def test_the_reserve_for_a_width_is_what_its_back_end_takes():
    flags = "--context-length=8192 --cuda-graph-max-bs-decode=8 --attention-backend="
    with launcher("H100") as launch:
        for back_end in ("fa3", "triton"):
            cell, log = launch("dense", flags + back_end, LONGER_CONTEXT, print_memory_of_widths)
            assert cell.stage == "examined", log[-3000:]
            shares = list(map(float, re.findall(r"share of the reserve: (.*)", log)))
            assert shares == [pytest.approx(1, abs=0.15)] * (2 if back_end == "fa3" else 4)


def test_the_matrix_reaches_the_check_that_refuses_ragged_graphs_on_xqa():
    for device in ("H100", "RTX 5090"):
        cell, log = tried_on(device)["trtllm_mha", "forced"]
        assert cell.stage == "attention"
        assert "the xqa impl (sm90 / sm120) rejects it" in log
