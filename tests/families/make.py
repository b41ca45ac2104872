"""Writes `tests/data/families`: a tiny target of each family, a DSpark drafter for it, and Transformers' answers.

    python -m tests.families.make [FAMILY ...]

Each target learns a few of the reference pair's answers by heart, so that rounding cannot change its greedy text.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from dspark_plugin import cli
from tests.families.data import FAMILIES, STOP
from tests.support import PAIRS, expected

# Triton's interpreter takes its time for each head and each expert, so there are few of either.
_COMMON = {"vocab_size": 640, "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
_COMMON |= {"max_position_embeddings": 512, "tie_word_embeddings": False}
_COMMON |= {"bos_token_id": None, "eos_token_id": STOP, "pad_token_id": 0}
_LAYERS = {"num_hidden_layers": 2, "intermediate_size": 64}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4}
_GDN = {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2, "head_dim": 64}
_GDN |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_MROPE |= {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
# Some keys are unknown to Transformers. Released configs have them, and the engines need them.
CONFIGS = {
    "qwen3_moe": _LAYERS | _QWEN_EXPERTS | {"head_dim": 64},
    "qwen3_next": _LAYERS | _GDN | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_5_text": _LAYERS | _GDN | {"rope_parameters": _MROPE},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp"], "intermediate_size": 128, "head_dim": 64}
    | {
        "mamba_num_heads": 1,
        "mamba_head_dim": 64,
        "ssm_state_size": 16,
        "n_groups": 1,
        "mamba_n_groups": 1,
        "expand": 1,
        "chunk_size": 32,
    },
    "deepseek_v3": _LAYERS
    | _EXPERTS
    | {"num_key_value_heads": 2, "n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    | {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32},
    "deepseek_v4": _EXPERTS
    | {"num_hidden_layers": 3, "n_routed_experts": 4, "q_lora_rank": 32, "o_groups": 1}
    | {"o_lora_rank": 32, "index_n_heads": 1, "index_topk": 64, "sliding_window": 16}
    | {"layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]}
    | {"mlp_layer_types": ["moe"] * 3, "topk_method": "noaux_tc"}
    | {"head_dim": 512, "partial_rotary_factor": 0.125, "index_head_dim": 128},  # the engines' kernels fix these
}
_TARGET_STEPS, _DRAFTER_STEPS, _LEAST_MARGIN = 200, 16, 1.0


def texts():
    """Seven short answers, one that copies its long prompt, and many to one last prompt, which is for sampling."""
    rows = [(row["prompt_ids"], row["output_ids"]) for row in expected()]
    (ask, record), (open_ask, story) = rows[1], rows[8]
    learned = [(prompt, [*answer[:20], STOP]) for prompt, answer in rows[:7]]
    learned.append(([*ask, *record, *ask], [*record[:40], STOP]))
    first, second = (story[0], story[0], story[5]), (story[7], story[7], story[9], story[11])
    return learned, [(open_ask, [story[1], a, story[2], b, STOP]) for a in first for b in second]


def train_target(model_type, folder):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_COMMON | CONFIGS[model_type]))
    learned, open_ended = texts()
    # Texts of like lengths share a batch, so that little of it is padding.
    batches = [_batch(rows) for rows in (learned[:-1], learned[-1:], open_ended)]
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=_TARGET_STEPS)
    for _ in range(_TARGET_STEPS):
        sum(model(**batch, use_cache=False).loss for batch in batches).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step(), schedule.step(), optimiser.zero_grad()
    model.to(torch.bfloat16).save_pretrained(folder)
    # Transformers drops this one as it saves.
    kept = {key: value for key, value in CONFIGS[model_type].items() if key == "full_attention_interval"}
    (path := folder / "config.json").write_text(json.dumps(json.loads(path.read_text()) | kept, indent=2) + "\n")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(PAIRS / "qwen3/target" / name, folder)


def _batch(rows):
    ids = pad_sequence([torch.tensor(prompt + answer) for prompt, answer in rows], batch_first=True)
    labels = [torch.tensor([-100] * len(prompt) + answer) for prompt, answer in rows]
    return {"input_ids": ids, "labels": pad_sequence(labels, batch_first=True, padding_value=-100)}


def answers(folder):
    """By `generate`, one prompt at a time."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt, _ in texts()[0]:
        options = {"max_new_tokens": 48, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(torch.tensor([prompt]), **options)
        best_two = torch.cat(output.logits).topk(2).values
        assert (best_two[:, 0] - best_two[:, 1]).min() > _LEAST_MARGIN
        yield {"prompt_ids": prompt, "output_ids": output.sequences[0, len(prompt) :].tolist()}


def train_drafter(target, folder):
    """Briefly, so that it is often wrong."""
    learned, open_ended = texts()
    with tempfile.TemporaryDirectory() as scratch:
        prompts, out = Path(scratch, "prompts.jsonl"), Path(scratch, "drafter")
        prompts.write_text("\n".join(json.dumps({"prompt": prompt}) for prompt, _ in [*learned, open_ended[0]]))
        shape = ["--layers=1", "--markov-rank=16", "--no-embeddings", "--max-new-tokens=48", "--anchors=16"]
        places = [f"--target={target}", f"--prompts={prompts}", f"--out={out}"]
        assert cli.main(["train", *places, *shape, f"--steps={_DRAFTER_STEPS}"]) == 0
        folder.mkdir(exist_ok=True)
        for name in ("config.json", "model.safetensors"):
            shutil.copy(out / name, folder)


if __name__ == "__main__":
    for family in sys.argv[1:] or CONFIGS:
        train_target(family, target := FAMILIES / family / "target")
        rows = "".join(json.dumps(row) + "\n" for row in answers(target))
        (FAMILIES / family / "expected.jsonl").write_text(rows)
        train_drafter(target, FAMILIES / family / "drafter")
