"""A prompt, and the target's exact law for what follows it."""

import functools
from collections import Counter

import numpy as np
import torch
from scipy.stats import chi2_contingency
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import PAIRS, expected

NEW_TOKENS, SAMPLES, SIGNIFICANCE = 7, 1500, 1e-3


@functools.cache
def skewed_prompt(earlier_records=0):
    """A record, cut so that its skewed `age` is the first draft, and its skewed `active` a later one."""
    row = next(row for row in expected() if row["kind"] == "record")
    pieces = AutoTokenizer.from_pretrained(PAIRS / "qwen3/target").batch_decode([[t] for t in row["output_ids"]])
    ages = [at for at, piece in enumerate(pieces) if piece == "age"]
    return row["prompt_ids"] + row["output_ids"][: ages[earlier_records] + 1]


@functools.cache
def exact_law(earlier_records=0):
    return law_of(PAIRS / "qwen3/target", skewed_prompt(earlier_records), NEW_TOKENS, torch.float64)


def law_of(target, prompt, tokens, dtype):
    """The probability, by Transformers, of every continuation that has at least 0.1%."""
    model, likely = AutoModelForCausalLM.from_pretrained(target, dtype=dtype), {(): 1.0}
    for _ in range(tokens):
        with torch.no_grad():
            rows = model(torch.tensor([prompt + list(text) for text in likely])).logits[:, -1].softmax(-1)
        likely = {
            (*text, token): chance * float(row[token])
            for (text, chance), row in zip(likely.items(), rows, strict=True)
            for token in (row * chance >= 1e-3).nonzero().flatten().tolist()
        }
    return likely


FILTERS = {
    "top-k": {"temperature": 1.7, "top_k": 3},
    "top-p": {"temperature": 1.7, "top_p": 0.7},
    "min-p": {"temperature": 1.7, "min_p": 0.2},
    "penalties": {"temperature": 1.3, "repetition_penalty": 1.4, "frequency_penalty": 0.8, "presence_penalty": 0.6},
}
"""Sampling options, by the names that both engines give them. Each changes the law of `skewed_prompt`."""
UNFILTERED = {heat: {"temperature": heat} for heat in (1.7, 1.3)}
"""Their controls, by temperature."""


def same_law_p_value(texts, others):
    """Of two samples coming from one law. Texts that are too rare to be tested alone share one cell."""
    counts = Counter(texts), Counter(others)
    cells = [text for text, count in (counts[0] + counts[1]).items() if count >= 16]
    table = np.array([[count[text] for text in cells] for count in counts])
    rest = np.array([len(texts), len(others)]) - table.sum(axis=1)
    table = np.column_stack([table, rest]) if rest.any() else table
    assert table.shape[1] >= 2, "nothing was left to chance"
    result = chi2_contingency(table).pvalue
    print(f"p = {result:.2g}: {table.tolist()}")
    return result


def check_same_law(texts, plain_texts, significance=SIGNIFICANCE):
    assert same_law_p_value(texts, plain_texts) > significance
