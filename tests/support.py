"""Paths and data that tests of every kind share."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.stats import chisquare

ROOT = Path(__file__).parent.parent
PAIRS = ROOT / "tests/data/reference-pairs"
SHARED = ROOT.parent / "shared"

# Tests move the cache of profiles. Models and the engines' own files stay where they were.
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(_CACHE / "huggingface"))
os.environ.setdefault("VLLM_CACHE_ROOT", str(_CACHE / "vllm"))

# The environment before any test, or any engine in this process, has changed it.
USERS_ENV = {name: value for name, value in os.environ.items() if not name.startswith("DSPARK_")}
CLEAN_ENV = USERS_ENV | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # a process that is forked need not import vLLM again
PRIVATE_ENV = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def expected(drafter="markov", family="qwen3"):
    """DeepSpec's greedy runs: `prompt_ids`, `output_ids` and `accepted_drafts_per_round`."""
    lines = (PAIRS / family / "expected" / f"drafter-{drafter}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def kill_while_saving(profile, path):
    """A process saves this profile there, and is killed as it saves it again."""
    program = """
import os, pathlib, sys
from dspark_plugin.scheduler.cost._profile import load_profile, save_profile
profile, path = load_profile(pathlib.Path(sys.argv[1])), pathlib.Path(sys.argv[2])
path.parent.mkdir(parents=True, exist_ok=True)
save_profile(path, profile)
os.fsync = lambda file: (os.ftruncate(file, 9), os.kill(os.getpid(), 9))
save_profile(path, profile)
"""
    assert subprocess.run([sys.executable, "-c", program, profile, path]).returncode == -signal.SIGKILL


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def linear_profile(path, *, fixed, per_token, draft=0, draft_per_request=0):
    curves = {
        "verify": {"at": [0, 1], "seconds": [0, per_token]},
        "draft": {"at": [1, 2], "seconds": [draft, draft + draft_per_request]},
    }
    return write_json(path, {"format": "dspark-profile", "version": 1, "fixed_seconds": fixed, **curves})


def with_config(source, folder, **changes):
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | changes))
    return str(folder)


def chi_square(texts, law):
    """The p-value of sampled texts under a law. Texts that are too rare to be tested alone share one cell."""
    seen, total = Counter(texts), len(texts)
    cells = [text for text, chance in law.items() if chance * total >= 8]
    assert len(cells) >= 4
    observed, wanted = np.array([[seen[text], law[text] * total] for text in cells]).T
    # Top-p can leave nothing for the shared cell. One text there is then enough to fail.
    wanted = np.append(wanted, max(total - wanted.sum(), 1e-3))
    observed = np.append(observed, total - observed.sum())
    result = chisquare(observed, wanted * total / wanted.sum()).pvalue
    print(f"p = {result:.2g}: {observed} against {wanted.round()}")
    return result


REFERENCE_DRAFTERS = [
    *(("qwen3", name) for name in ("markov", "gated", "rnn", "parallel", "weak")),
    ("gemma4", "markov"),
]
SPECULATORS = ROOT / "tests/data/speculators"
SPECULATORS_DRAFTERS = ["anchor-predicts", "masks-predict", "reduced-vocabulary"]


def speculators_blocks(name):
    """What the `speculators` package drafts after `ids`, whose last is the anchor."""
    return [json.loads(line) for line in (SPECULATORS / f"{name}.jsonl").read_text().splitlines()]


def in_dialect(dialect, source, folder):
    """A DeepSpec checkpoint with the same weights, as another trainer would write its config."""
    flat = json.loads((source / "config.json").read_text())
    heads = [
        "mask_token_id",
        "markov_rank",
        "markov_head_type",
        "enable_confidence_head",
        "confidence_head_with_markov",
    ]
    ours = {key: flat.pop(key) for key in heads if key in flat}
    taps = flat.pop("target_layer_ids")
    if dialect == "specforge":
        nested = ours | {"target_layer_ids": taps, "projector_type": "dspark"}
        config = flat | {"architectures": ["DSparkDraftModel"], "dflash_config": nested}
    elif dialect == "dflash":
        nested = {"mask_token_id": ours["mask_token_id"], "target_layer_ids": taps, "sample_from_anchor": True}
        config = flat | {"architectures": ["DFlashDraftModel"], "dflash_config": nested}
    else:
        proposal = {"proposal_type": "greedy", "speculative_tokens": flat["block_size"]}
        config = ours | {
            "architectures": ["DSparkDraftModel"],
            "speculators_model_type": "dspark",
            "speculators_config": {"proposal_methods": [proposal], "verifier": {"name_or_path": "target"}},
            "aux_hidden_state_layer_ids": [tap + 1 for tap in taps],
            "block_size": flat.pop("block_size"),
            "transformer_layer_config": {key: value for key, value in flat.items() if key != "architectures"},
        }
    shutil.copytree(source, folder)
    write_json(folder / "config.json", config)
    if dialect == "dflash":
        with_tensors(folder, drop=["confidence_head.proj.weight", "confidence_head.proj.bias"])
    return str(folder)


def interleaved(source, folder, **keys):
    """The same drafter, with the two of each rotated pair side by side."""
    from safetensors.torch import load_file

    size = json.loads((source / "config.json").read_text())["head_dim"]
    order = [half * size // 2 + at for at in range(size // 2) for half in (0, 1)]
    turned = {
        name: tensor.unflatten(0, (-1, size))[:, order].flatten(0, 1)
        for name, tensor in load_file(source / "model.safetensors").items()
        if re.search(r"\.[qk]_(proj|norm)\.", name)
    }
    with_tensors(with_config(source, folder, **keys), **turned)
    return folder


def with_tensors(folder, drop=(), **changes):
    """Rewrite the weights in a folder."""
    from safetensors.torch import load, save_file

    path = Path(folder) / "model.safetensors"
    tensors = {name: tensor for name, tensor in load(path.read_bytes()).items() if name not in drop}
    save_file(tensors | changes, path)
    return str(folder)


def padded_drafter(folder):
    """The reference drafter without a third of its tokens, and the reference decoder's rounds with it."""
    import torch
    from safetensors.torch import load_file, save_file

    from dspark_plugin.decoding import Decoder
    from dspark_plugin.drafter.model._padding import W2, padded_heads

    with_config(PAIRS / "qwen3/drafter-markov", folder, markov_rank=33)
    tensors, kept = load_file(folder / "model.safetensors"), torch.tensor([n for n in range(640) if n % 3])
    save_file(tensors | padded_heads(tensors | {W2: tensors[W2][kept]}, kept), folder / "model.safetensors")
    rows, decoder = expected()[:3], Decoder(PAIRS / "qwen3/target", folder, device="cpu")
    runs = decoder.generate([row["prompt_ids"] for row in rows], policy="fixed")
    rounds = [run.accepted_drafts_per_round for run in runs]
    assert rounds != [row["accepted_drafts_per_round"] for row in rows]
    return str(folder), [row | {"accepted_drafts_per_round": own} for row, own in zip(rows, rounds, strict=True)]
