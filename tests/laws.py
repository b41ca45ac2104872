"""A prompt, and the target's exact law for what follows it."""

import functools

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import PAIRS, expected

NEW_TOKENS, SAMPLES, SIGNIFICANCE = 7, 1500, 1e-3


@functools.cache
def skewed_prompt():
    """A record, cut so that its skewed `age` is the first draft, and its skewed `active` a later one."""
    row = next(row for row in expected() if row["kind"] == "record")
    pieces = AutoTokenizer.from_pretrained(PAIRS / "qwen3/target").batch_decode([[t] for t in row["output_ids"]])
    return row["prompt_ids"] + row["output_ids"][: pieces.index("age") + 1]


@functools.cache
def exact_law():
    """The probability, by Transformers, of every continuation that has at least 0.1%."""
    model = AutoModelForCausalLM.from_pretrained(PAIRS / "qwen3/target", dtype=torch.float64)
    prompt, likely = skewed_prompt(), {(): 1.0}
    for _ in range(NEW_TOKENS):
        with torch.no_grad():
            rows = model(torch.tensor([prompt + list(text) for text in likely])).logits[:, -1].softmax(-1)
        likely = {
            (*text, token): chance * float(row[token])
            for (text, chance), row in zip(likely.items(), rows, strict=True)
            for token in (row * chance >= 1e-3).nonzero().flatten().tolist()
        }
    return likely
