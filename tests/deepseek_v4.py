"""A tiny DeepSeek-V4 with random weights, and its DSpark drafter in the same checkpoint."""

import shutil

import torch
from safetensors.torch import save_file

from tests.support import PAIRS, write_json

BLOCK_SIZE, DRAFTER_LAYERS = 5, 3
_WIDTH, _VOCABULARY, _HEADS, _LOW_RANK, _EXPERTS, _STREAMS, _MARKOV_RANK = 256, 640, 8, 128, 8, 4, 32
_HEAD, _INDEX_HEAD, _INDEX_HEADS = 512, 128, 64  # the engines' kernels fix these
_COMPRESSION = [0, 4, 128, 4]  # a layer of each kind

CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 3,
    "vocab_size": _VOCABULARY,
    "hidden_size": _WIDTH,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": len(_COMPRESSION),
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 4096,
    # Attention.
    "attention_bias": False,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": 1,
    "head_dim": _HEAD,
    "qk_rope_head_dim": 64,
    "q_lora_rank": _LOW_RANK,
    "o_lora_rank": _LOW_RANK,
    "o_groups": 2,
    "sliding_window": 128,
    "compress_ratios": _COMPRESSION + [0] * DRAFTER_LAYERS,
    "index_head_dim": _INDEX_HEAD,
    "index_n_heads": _INDEX_HEADS,
    "index_topk": 512,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
    | {"beta_fast": 32, "beta_slow": 1},
    # Experts.
    "moe_intermediate_size": _WIDTH,
    "n_routed_experts": _EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "swiglu_limit": 10.0,
    # Hyper-connections.
    "hc_mult": _STREAMS,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    # The drafter.
    "dspark_block_size": BLOCK_SIZE,
    "dspark_noise_token_id": 4,
    "dspark_target_layer_ids": [1, 2, 3],
    "dspark_markov_rank": _MARKOV_RANK,
}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}


def tiny_checkpoint(folder, *, quantised=True):
    """As released, most matrices are in blocks of FP8. Here the experts' are too, where DeepSeek's are FP4."""
    folder.mkdir(parents=True, exist_ok=True)
    for tokenizer_file in (PAIRS / "qwen3/target").glob("tokenizer*"):
        shutil.copy(tokenizer_file, folder)
    quantisation = {"expert_dtype": "fp8", "quantization_config": _FP8 | {"weight_block_size": [128, 128]}}
    write_json(folder / "config.json", CONFIG | (quantisation if quantised else {}))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        save_file(_tensors(quantised), folder / "model.safetensors")
    return str(folder)


def _tensors(quantised):
    tensors = {}

    def plain(name, *shape, dtype=torch.bfloat16):
        tensors[name] = (0.05 * torch.randn(shape)).to(dtype)

    def norm(name, size):
        tensors[f"{name}.weight"] = (1 + 0.05 * torch.randn(size)).bfloat16()

    def matrix(name, rows, columns):
        if not quantised:
            return plain(f"{name}.weight", rows, columns)
        tensors[f"{name}.weight"] = torch.randn(rows, columns).to(torch.float8_e4m3fn)
        tensors[f"{name}.scale"] = torch.full((rows // 128, columns // 128), 2.0**-4).to(torch.float8_e8m0fnu)
        return None

    def mixer(name, outputs, scales):
        for part, shape in {"fn": (outputs, _STREAMS * _WIDTH), "base": (outputs,), "scale": (scales,)}.items():
            plain(f"{name}_{part}", *shape, dtype=torch.float32)

    def compressor(name, ratio, head):
        width = head * (2 if ratio == 4 else 1)  # at that ratio, windows overlap
        plain(f"{name}.ape", ratio, width, dtype=torch.float32)
        plain(f"{name}.wkv.weight", width, _WIDTH)
        plain(f"{name}.wgate.weight", width, _WIDTH)
        norm(f"{name}.norm", head)

    def layer(name, *, ratio=0, hashed=False):
        for part in ("attn", "ffn"):
            norm(f"{name}.{part}_norm", _WIDTH)
            mixer(f"{name}.hc_{part}", (2 + _STREAMS) * _STREAMS, 3)
        plain(f"{name}.attn.attn_sink", _HEADS, dtype=torch.float32)
        matrix(f"{name}.attn.wq_a", _LOW_RANK, _WIDTH)
        norm(f"{name}.attn.q_norm", _LOW_RANK)
        matrix(f"{name}.attn.wq_b", _HEADS * _HEAD, _LOW_RANK)
        matrix(f"{name}.attn.wkv", _HEAD, _WIDTH)
        norm(f"{name}.attn.kv_norm", _HEAD)
        matrix(f"{name}.attn.wo_a", 2 * _LOW_RANK, _HEADS * _HEAD // 2)
        matrix(f"{name}.attn.wo_b", _WIDTH, 2 * _LOW_RANK)
        if ratio:
            compressor(f"{name}.attn.compressor", ratio, _HEAD)
        if ratio == 4:
            compressor(f"{name}.attn.indexer.compressor", ratio, _INDEX_HEAD)
            matrix(f"{name}.attn.indexer.wq_b", _INDEX_HEADS * _INDEX_HEAD, _LOW_RANK)
            plain(f"{name}.attn.indexer.weights_proj.weight", _INDEX_HEADS, _WIDTH)
        plain(f"{name}.ffn.gate.weight", _EXPERTS, _WIDTH)
        if hashed:
            tensors[f"{name}.ffn.gate.tid2eid"] = torch.rand(_VOCABULARY, _EXPERTS).argsort()[:, :2].contiguous()
        else:
            plain(f"{name}.ffn.gate.bias", _EXPERTS, dtype=torch.float32)
        for expert in ("shared_experts", *(f"experts.{number}" for number in range(_EXPERTS))):
            for part in ("w1", "w2", "w3"):
                matrix(f"{name}.ffn.{expert}.{part}", _WIDTH, _WIDTH)

    plain("embed.weight", _VOCABULARY, _WIDTH)
    plain("head.weight", _VOCABULARY, _WIDTH)
    for number, ratio in enumerate(_COMPRESSION):
        layer(f"layers.{number}", ratio=ratio, hashed=number == 0)
    for number in range(DRAFTER_LAYERS):
        layer(f"mtp.{number}")
    last = f"mtp.{DRAFTER_LAYERS - 1}."
    for prefix in ("", last):
        norm(f"{prefix}norm", _WIDTH)
        mixer(f"{prefix}hc_head", _STREAMS, 1)
    matrix("mtp.0.main_proj", _WIDTH, 3 * _WIDTH)
    norm("mtp.0.main_norm", _WIDTH)
    for table in ("markov_w1", "markov_w2"):
        plain(f"{last}markov_head.{table}.weight", _VOCABULARY, _MARKOV_RANK)
    plain(f"{last}confidence_head.proj.weight", 1, _WIDTH + _MARKOV_RANK)
    return tensors
