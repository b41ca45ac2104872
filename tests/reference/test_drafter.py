"""The shared drafter and its reader, against what DeepSpec and speculators compute."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from dspark_plugin.drafter._checkpoint import Checkpoint
from dspark_plugin.drafter.model._loading import empty_drafter, load_drafter
from dspark_plugin.support._errors import InputError
from tests.core.test_dialects import V4
from tests.support import (
    PAIRS,
    REFERENCE_DRAFTERS,
    SHARED,
    SPECULATORS,
    SPECULATORS_DRAFTERS,
    expected,
    in_dialect,
    speculators_blocks,
    with_config,
    with_tensors,
    write_json,
)

MARKOV = PAIRS / "qwen3/drafter-markov"
IDS = expected()[1]["prompt_ids"] + expected()[1]["output_ids"][:9]


@functools.cache
def target(family="qwen3"):
    return AutoModelForCausalLM.from_pretrained(PAIRS / family / "target", dtype=torch.float32)


def load(folder, family="qwen3"):
    return load_drafter(Checkpoint(str(folder)), target(family))


@torch.no_grad()
def block_after(drafter, ids, family="qwen3"):
    """The tensors of one greedy block, whose anchor is the last id."""
    context, anchor, positions = torch.tensor([ids[:-1]]), torch.tensor(ids[-1:]), torch.arange(len(ids) - 1)[None]
    features = drafter.features(target(family)(context, output_hidden_states=True).hidden_states)
    hidden = drafter(anchor, torch.tensor([len(ids) - 1]), drafter.context(features, positions), positions)
    found = vars(drafter.draft(hidden, anchor)) | {
        "context_features": features,
        "hidden": hidden,
        "base_logits": drafter.base_logits(hidden),
    }
    return {name: tensor[0] for name, tensor in found.items() if tensor is not None}


@pytest.mark.parametrize(("family", "name"), REFERENCE_DRAFTERS)
def test_a_block_matches_deepspec(family, name):
    wanted = load_file(PAIRS / family / f"expected/drafter-{name}.safetensors")
    ids = wanted["block.context_ids"].tolist() + wanted["block.anchor_id"].tolist()
    found = block_after(load(PAIRS / family / f"drafter-{name}", family), ids, family)
    assert len(found) == 6
    torch.testing.assert_close(found, {key: wanted[f"block.{key}"] for key in found}, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", SPECULATORS_DRAFTERS)
def test_a_checkpoint_from_speculators_drafts_what_it_drafts_there(name):
    drafter = load(SPECULATORS / name)
    for wanted in speculators_blocks(name):
        found = block_after(drafter, wanted["ids"])
        assert found["tokens"].tolist() == wanted["tokens"]
        assert found["confidence_logits"].tolist() == pytest.approx(wanted["confidence_logits"], abs=1e-4)


@pytest.mark.parametrize(("dialect", "name"), [("specforge", "gated"), ("speculators", "rnn"), ("dflash", "parallel")])
def test_the_same_weights_draft_the_same_in_every_dialect(dialect, name, tmp_path):
    source = PAIRS / f"qwen3/drafter-{name}"
    assert block_after(load(in_dialect(dialect, source, tmp_path / "d")), IDS)["logits"].equal(
        block_after(load(source), IDS)["logits"]
    )


def sharded(folder):
    shutil.copytree(MARKOV, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(MARKOV / "model.safetensors")
    shard_of = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}, folder / shard)
    write_json(folder / "model.safetensors.index.json", {"weight_map": shard_of})
    return folder


def test_shards_and_a_borrowed_embedding_change_nothing(tmp_path):
    bare = with_tensors(with_config(MARKOV, tmp_path / "bare"), drop=["embed_tokens.weight", "lm_head.weight"])
    for folder in (sharded(tmp_path / "sharded"), bare):
        assert block_after(load(folder), IDS)["logits"].equal(block_after(load(MARKOV), IDS)["logits"])


def test_a_reduced_vocabulary_borrows_its_rows_of_the_lm_head(tmp_path):
    source = SPECULATORS / "reduced-vocabulary"
    bare = with_tensors(with_config(source, tmp_path / "d"), drop=["lm_head.weight"])
    assert block_after(load(bare), IDS)["logits"].equal(block_after(load(source), IDS)["logits"])


def test_a_hub_id_is_read_at_its_revision(tmp_path, monkeypatch):
    """Through the hub's real client, from its cache."""
    repository = tmp_path / "models--someone--drafter"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/v2").write_text("b" * 40)
    shutil.copytree(PAIRS / "qwen3/drafter-rnn", repository / "snapshots" / ("a" * 40))
    sharded(repository / "snapshots" / ("b" * 40))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_drafter(Checkpoint("someone/drafter", "a" * 40), target()).description.head == "rnn"
    assert load_drafter(Checkpoint("someone/drafter", "v2"), target()).description.head == "vanilla"
    with pytest.raises(InputError, match="could not be fetched from the hub at revision v3"):
        Checkpoint("someone/drafter", "v3").description()


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {"drop": ["fc.weight"]}, "missing: fc.weight"),
        ({}, {"extra.weight": torch.zeros(1)}, "not used by this config: extra.weight"),
        ({"markov_head_type": "gated"}, {}, "missing: markov_head.gate_proj.bias"),
        ({"target_layer_ids": [0, 1]}, {}, r"fc.weight is \[128, 384\], not \[128, 256\]"),
        ({}, {"fc.weight": torch.zeros(128, 48, dtype=torch.int32)}, r"packed.*fc.weight \(torch.int32\)"),
        ({"target_layer_ids": [0, 1, 9], "num_target_layers": None}, {}, "the target has 4"),
        ({"vocab_size": 700}, {}, "vocabulary size of 700; this one's is 640"),
        ({"hidden_act": "swoosh"}, {}, "'hidden_act'"),
    ],
)
def test_a_checkpoint_that_does_not_fit_names_the_cause(config, tensors, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(with_tensors(with_config(MARKOV, tmp_path / "d", **config), **tensors))


def test_a_vocabulary_map_that_points_outside_is_refused(tmp_path):
    with pytest.raises(InputError, match="d2t"):
        load(with_tensors(with_config(SPECULATORS / "reduced-vocabulary", tmp_path / "d"), d2t=torch.full((200,), 500)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1000]), "model-1.safetensors is truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda path: path.unlink(), "has no model-1.safetensors"),
        (lambda path: path.with_name("model.safetensors.index.json").unlink(), "Pickled weights"),
        (
            lambda path: write_json(path.with_name("model.safetensors.index.json"), {"weight_map": {"a": "../x"}}),
            "same folder",
        ),
        (lambda path: write_json(path.with_name("config.json"), V4), "runs only in the engines"),
    ],
)
def test_a_damaged_file_is_named(damage, message, tmp_path):
    damage(sharded(tmp_path / "d") / "model-1.safetensors")
    with pytest.raises(InputError, match=message):
        load(tmp_path / "d")


@pytest.mark.parametrize(("family", "name"), REFERENCE_DRAFTERS)
def test_a_draft_never_reads_a_value_on_the_host(family, name):
    """Meta tensors have no values, so this fails on anything that a CUDA graph could not capture for that reason."""
    drafter = empty_drafter(Checkpoint(str(PAIRS / family / f"drafter-{name}")).description(), name)
    with torch.device("meta"):
        assert drafter.draft(torch.zeros(3, 7, 128), torch.zeros(3, dtype=torch.long)).tokens.shape == (3, 7)


@pytest.mark.skipif(not SHARED.exists(), reason="../shared is absent")
def test_the_published_qwen3_8b_drafter_has_our_tensors():
    folder = SHARED / "field/drafters"
    rows = [line.split("\t") for line in (folder / "dspark_qwen3_8b_block7.tensors.tsv").read_text().splitlines()[1:]]
    published = {row[0].replace(".N.", f".{n}."): tuple(map(int, row[2].split(","))) for row in rows for n in range(5)}
    drafter = empty_drafter(Checkpoint(str(folder / "dspark_qwen3_8b_block7.config.json")).description(), "8b")
    assert {name: tuple(tensor.shape) for name, tensor in drafter.state_dict().items()} == published
