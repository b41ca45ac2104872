"""Writes the checkpoints in this folder with the `speculators` package, and the blocks that it drafts from them.

Run it in an environment with speculators==0.9.0. The weights are random, scaled so that every part matters.
"""

import json
from pathlib import Path

import torch
from speculators.models.dspark.core import DSparkDraftModel
from transformers import AutoModelForCausalLM, Qwen3Config

HERE = Path(__file__).parent
TARGET = HERE.parent / "reference-pairs/qwen3/target"
CASES = {
    "anchor-predicts": {"layers": ["full_attention"] * 3, "taps": [1, 3], "block_size": 4, "markov_rank": 8},
    "masks-predict": {
        "layers": ["sliding_attention", "full_attention"],
        "taps": [2],
        "block_size": 6,
        "markov_rank": 16,
        "markov_head_type": "rnn",
        "sample_from_anchor": False,
    },
    "reduced-vocabulary": {
        "layers": ["full_attention"],
        "taps": [1, 2, 3],
        "block_size": 3,
        "markov_rank": 4,
        "markov_head_type": "gated",
        "draft_vocab_size": 200,
    },
}


def build(layers, taps, draft_vocab_size=640, **options):
    config = Qwen3Config(
        vocab_size=640,
        hidden_size=128,
        intermediate_size=32,
        num_hidden_layers=len(layers),
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        layer_types=layers,
        use_sliding_window="sliding_attention" in layers,
        sliding_window=24,
        max_position_embeddings=8192,
    )
    vocabulary = {}
    if draft_vocab_size < 640:
        kept = torch.randperm(640)[:draft_vocab_size].sort().values
        vocabulary = {"d2t": kept - torch.arange(len(kept)), "t2d": torch.isin(torch.arange(640), kept)}
    model = DSparkDraftModel.from_training_args(
        config,
        verifier_name_or_path=str(TARGET),
        target_layer_ids=taps,
        draft_vocab_size=draft_vocab_size,
        mask_token_id=4,
        draft_attn_impl="eager",
        **vocabulary,
        **options,
    )
    for name, weight in model.named_parameters():
        if not name.startswith(("embed_tokens", "lm_head", "verifier")):
            spread = 0.5 if "markov_w" in name else 0.2 if weight.dim() == 1 else 1.5 * weight.shape[-1] ** -0.5
            weight.data.normal_(float("norm" in name), spread)
    model.config.speculators_config.verifier.name_or_path = "reference-pairs/qwen3/target"
    return model.to(torch.bfloat16)


def greedy_block(model, hidden_states, ids):
    """The package has only a teacher-forced pass. Feeding each token back in turn makes it a greedy one."""
    size, anchor = model.block_size, len(ids) - 1
    first = 0 if model.config.sample_from_anchor else 1
    tokens = torch.tensor([ids + [0] * (size + 1)])
    padded = [torch.nn.functional.pad(layer, (0, 0, 0, size + 1)) for layer in hidden_states]
    features = torch.cat([padded[tap] for tap in model.target_layer_ids], dim=-1)
    only_anchor = (torch.arange(tokens.shape[1]) == anchor)[None]
    hidden, logits, *_ = model._backbone_forward(features, tokens, only_anchor, padded[-1], tokens * 0, max_anchors=1)
    block = [ids[-1]]
    for slot in range(first, size):
        previous = torch.tensor([([ids[-1]] * first + block + [0] * size)[:size]])
        bias = model.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
        best = int((logits + bias)[0, slot].argmax())
        block.append(best + (int(model.d2t[best]) if model.use_draft_vocab else 0))
    confidence = model.confidence_head(torch.cat([hidden, model.markov_head.prev_embeddings(previous)], dim=-1))
    return {"ids": ids, "tokens": block[1:], "confidence_logits": [round(x, 5) for x in confidence[0, first:].tolist()]}


@torch.no_grad()
def main():
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    rows = list(map(json.loads, (TARGET.parent / "expected/drafter-markov.jsonl").read_text().splitlines()))
    texts = [row["prompt_ids"] + row["output_ids"][:length] for row in rows[:3] for length in (1, 8, 30)]
    for name, case in CASES.items():
        model = build(**case)
        model.save_pretrained(HERE / name)
        for source in (HERE / name).glob("*.py"):  # the package copies its own code beside the weights
            source.unlink()
        model = model.float().eval()
        model.rotary_emb = type(model.rotary_emb)(model.rotary_emb.config)  # undo its rounding to bfloat16
        states = [target(torch.tensor([ids]), output_hidden_states=True).hidden_states for ids in texts]
        blocks = [greedy_block(model, hidden, ids) for hidden, ids in zip(states, texts, strict=True)]
        (HERE / f"{name}.jsonl").write_text("".join(json.dumps(block) + "\n" for block in blocks))


if __name__ == "__main__":
    main()
