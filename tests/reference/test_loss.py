"""The training loss, against DeepSpec's and against plain autograd."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from dspark_plugin.commands.train import _loss
from dspark_plugin.commands.train._batches import Batch, Example
from dspark_plugin.commands.train._teacher import Teacher
from dspark_plugin.decoding._target import Target
from dspark_plugin.drafter._checkpoint import Checkpoint
from dspark_plugin.drafter.model._loading import load_drafter
from tests.support import PAIRS, REFERENCE_DRAFTERS, SPECULATORS


def student_and_batch(family, folder, recorded):
    target, saved = Target(PAIRS / family / "target", device="cpu"), load_file(recorded)
    drafter = load_drafter(Checkpoint(str(folder)), target.model).requires_grad_()
    rows = zip(*(saved[f"loss.{name}"] for name in ("input_ids", "loss_mask", "anchor_positions")), strict=True)
    examples = [Example(ids[: mask.nonzero().max() + 1].tolist(), anchors.tolist()) for ids, mask, anchors in rows]
    student = _loss.Student(drafter, Teacher(target, drafter.description), torch.ones(drafter.fc.in_features))
    return student, Batch.of(examples, drafter.description.block_size, "cpu"), saved


@pytest.mark.parametrize(("family", "name"), REFERENCE_DRAFTERS)
def test_the_terms_are_deepspecs(family, name):
    folder = PAIRS / family
    student, batch, saved = student_and_batch(
        family, folder / f"drafter-{name}", folder / f"expected/drafter-{name}.safetensors"
    )
    total, terms = (value.detach() / batch.weights.sum() for value in student(batch))
    wanted = [saved[f"loss.{term}"].item() for term in ("total", *_loss.TERMS)]
    assert [total.item(), *terms.tolist()] == pytest.approx(wanted, abs=1e-4)


def plainly(student, batch):
    """One block at a time, over the whole vocabulary, through the path that drafts."""
    drafter, total = student.drafter, 0
    for ids, anchors, weights in zip(batch.ids, batch.anchors, batch.weights, strict=True):
        output = student.teacher._target.model(ids[None], output_hidden_states=True)
        states, positions = output.hidden_states, torch.arange(len(ids))[None]
        context = drafter.context(drafter.features(states), positions)
        for anchor, weight in zip(anchors, weights, strict=True):
            places = (anchor + torch.arange(len(weight))).clamp(max=len(ids) - 2)
            forced, drafter.target_ids = iter(ids[places + 1, None]), lambda chosen: chosen
            hidden = drafter(ids[anchor, None], anchor[None], context, positions)
            block = drafter.draft(hidden, ids[anchor, None], lambda logits, forced=forced: next(forced))
            target_probs = output.logits[0, places].softmax(-1)
            logits = torch.full_like(target_probs, -torch.inf).index_copy(1, student._vocabulary, block.logits[0])
            ce = F.cross_entropy(logits, ids[places + 1], reduction="none")
            l1 = (logits.softmax(-1) - target_probs).abs().sum(-1)
            bce = F.binary_cross_entropy_with_logits(block.confidence_logits[0], 1 - l1.detach() / 2, reduction="none")
            total = total + weight @ (0.1 * ce.masked_fill(ce.isinf(), 0) + 0.9 * l1 + bce)
    return total


@pytest.mark.parametrize(
    "folder",
    [
        PAIRS / "qwen3/drafter-weak",
        PAIRS / "qwen3/drafter-parallel",
        SPECULATORS / "masks-predict",
        SPECULATORS / "reduced-vocabulary",
    ],
    ids=lambda path: path.name,
)
def test_packed_blocks_and_chunks_give_the_gradients_of_the_plain_loss(folder, monkeypatch):
    monkeypatch.setitem(_loss._LOGITS_AT_ONCE, "cpu", 640 * 10)
    student, batch, _ = student_and_batch("qwen3", folder, PAIRS / "qwen3/expected/drafter-markov.safetensors")
    learned = [parameter for name, parameter in student.named_parameters() if "lm_head" not in name]
    found, wanted = student(batch)[0], plainly(student, batch)
    assert found.item() == pytest.approx(wanted.item(), rel=1e-4)
    for ours, theirs in zip(*(torch.autograd.grad(loss, learned) for loss in (found, wanted)), strict=True):
        assert (ours - theirs).norm() <= 2e-3 * theirs.norm()


def test_no_tensor_holds_the_logits_of_all_slots(monkeypatch):
    student, batch, _ = student_and_batch(
        "qwen3", PAIRS / "qwen3/drafter-markov", PAIRS / "qwen3/expected/drafter-markov.safetensors"
    )

    def most_rows():
        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **(kwargs or {}))
                if "softmax" in str(function) and result.shape[-1] == 640:
                    rows.append(result.numel() // 640)
                return result

        rows = []
        with Watch():
            student(batch)[0].backward()
        return max(rows)

    assert most_rows() == (batch.weights > 0).sum()
    monkeypatch.setitem(_loss._LOGITS_AT_ONCE, "cpu", 640 * 10)
    assert most_rows() == 10
