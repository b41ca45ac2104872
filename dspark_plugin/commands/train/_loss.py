"""The paper's loss: 0.1 · cross-entropy + 0.9 · ‖q − p‖₁ + the confidence head's BCE against 1 − ½‖q − p‖₁."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dspark_plugin.commands.train._batches import Batch
from dspark_plugin.commands.train._teacher import Reading, Teacher
from dspark_plugin.decoding import TOKENS_IN_A_PASS
from dspark_plugin.drafter.model import Drafter, KeysValues, kept_tokens

TERMS = {"ce": 0.1, "l1": 0.9, "confidence": 1.0}
_LOGITS_AT_ONCE = {"cpu": 2**22}
_LOGITS_AT_ONCE_ELSEWHERE = 2**27


class Student(nn.Module):
    """A drafter whose forward pass is its loss."""

    feature_scale: Tensor
    """Each tap's features are brought to one size while `fc` learns. It is folded into `fc` afterwards."""

    def __init__(self, drafter: Drafter, teacher: Teacher, feature_scale: Tensor) -> None:
        super().__init__()
        self.drafter, self.teacher = drafter, teacher
        self.register_buffer("feature_scale", feature_scale)
        description, device = drafter.description, feature_scale.device
        self._vocabulary = drafter.target_ids(torch.arange(description.draft_vocab_size, device=device))
        self._padding = self._unpadded_rows = None
        if description.head == "vanilla" and drafter.d2t is None and (head := drafter.markov_head) is not None:
            tables = head.markov_w1.weight, head.markov_w2.weight
            # A padded head holds some tokens down by 1,000. As labels, they would cost that and undo the padding.
            # They have no chance either, so their rows are left out of the loss.
            if (kept := kept_tokens(*tables)) is not None:
                self._padding = [(table, table.detach()[:, -1].clone()) for table in tables]
                self._vocabulary, self._unpadded_rows = kept, drafter.lm_head.weight.detach()[kept]
        self._draft_ids = torch.full([description.vocab_size], -1, device=device)
        self._draft_ids[self._vocabulary] = torch.arange(len(self._vocabulary), device=device)
        self._teacher_rows = None if drafter.d2t is None else teacher.rows_for(self._vocabulary)

    def restore_padding(self) -> None:
        for table, column in self._padding or ():
            table.data[:, -1] = column

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The weighted sum of the loss, and those of its `TERMS`."""
        drafter, ids, reading = self.drafter, batch.ids, self.teacher.read(batch.examples)
        features, last_states = reading.states.tensor_split([-self.teacher.width], dim=-1)
        positions = torch.arange(ids.shape[1] - 1, device=ids.device).expand(len(ids), -1)
        context = self._context(features, positions)
        hidden = drafter(ids.gather(1, batch.anchors), batch.anchors, context, positions)

        texts, blocks = (batch.weights[..., 0] > 0).nonzero(as_tuple=True)
        weights = batch.weights[texts, blocks]
        # Slot k follows the token at the anchor's position + k, where the target's own prediction is too.
        before = batch.anchors[texts, blocks, None] + torch.arange(weights.shape[1], device=ids.device)
        before = before.clamp(max=positions.shape[1] - 1) + texts[:, None] * positions.shape[1]
        slots, mixed, confidence_logits = drafter.follow(hidden[texts, blocks], ids[:, :-1].flatten()[before])
        real = weights > 0
        weights, before = weights[real], before[real]
        loss, ce, l1 = self._distil(
            slots[real],
            None if mixed is None else mixed[real],
            weights,
            before,
            self._draft_ids[ids[:, 1:].flatten()[before]],
            Reading(last_states.flatten(0, 1), reading.normalisers.flatten()),
        )
        confidence = loss.new_zeros(())
        if confidence_logits is not None:
            overlap = (1 - l1 / 2).clamp(0, 1)
            confidence = F.binary_cross_entropy_with_logits(
                confidence_logits[real].float(), overlap, weights, reduction="sum"
            )
        return loss + TERMS["confidence"] * confidence, torch.stack([weights @ ce, weights @ l1, confidence.detach()])

    def _context(self, features: Tensor, positions: Tensor) -> list[KeysValues]:
        """A long text's is made in parts, and again for the gradients, since its features are far wider than it."""

        def of_part(own: Tensor, own_positions: Tensor) -> list[KeysValues]:
            return self.drafter.context(own.float() * self.feature_scale, own_positions)

        if positions.shape[1] <= TOKENS_IN_A_PASS:
            return of_part(features, positions)
        pairs = zip(features.split(TOKENS_IN_A_PASS, dim=1), positions.split(TOKENS_IN_A_PASS, dim=1), strict=True)
        by_layer = zip(*(checkpoint(of_part, *pair, use_reentrant=False) for pair in pairs), strict=True)
        return [
            (torch.cat([keys for keys, _ in parts], dim=2), torch.cat([values for _, values in parts], dim=2))
            for parts in by_layer
        ]

    def _distil(
        self, slots: Tensor, mixed: Tensor | None, weights: Tensor, before: Tensor, labels: Tensor, last: Reading
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The two terms over the vocabulary, a few slots at a time.

        Each chunk's gradients are taken at once, so that its logits can go. The sum that is returned has the value
        of the terms, and those gradients.
        """
        head = self.drafter.markov_head
        inputs = [slots]
        if head is not None and mixed is not None:
            inputs += mixed, head.markov_w2.weight[self._vocabulary] if self._padding else head.markov_w2.weight
        gradients = [torch.zeros_like(tensor) for tensor in inputs]
        ce, l1 = torch.zeros_like(weights), torch.zeros_like(weights)
        most = _LOGITS_AT_ONCE.get(slots.device.type, _LOGITS_AT_ONCE_ELSEWHERE) // len(self._vocabulary)
        for rows in before.argsort(stable=True).split(max(most, 1)):  # neighbours share the target's predictions
            leaves = [tensor.detach()[rows] for tensor in inputs[:2]] + [tensor.detach() for tensor in inputs[2:]]
            logits = self.drafter.base_logits(leaves[0].requires_grad_(), self._unpadded_rows).float()
            if len(leaves) > 1:
                logits = logits + F.linear(leaves[1].requires_grad_(), leaves[2].requires_grad_())
            ce[rows], l1[rows], slopes = self._compare(logits.detach(), before[rows], labels[rows, None], last)
            if torch.is_grad_enabled():
                found = torch.autograd.grad(logits, leaves, slopes.mul_(weights[rows, None]))
                for at, (gradient, part) in enumerate(zip(gradients, found, strict=True)):
                    gradient[rows if at < 2 else ...] += part
        linear = sum((tensor * gradient).sum() for tensor, gradient in zip(inputs, gradients, strict=True))
        assert isinstance(linear, Tensor)
        return weights @ (TERMS["ce"] * ce + TERMS["l1"] * l1) + (linear - linear.detach()), ce, l1

    def _compare(self, logits: Tensor, before: Tensor, labels: Tensor, last: Reading) -> tuple[Tensor, Tensor, Tensor]:
        """Each slot's cross-entropy and distance, and the slope of their share of the loss in its logits."""
        places, place_of = before.unique(return_inverse=True)
        target_logits = self.teacher.logits(last.states[places], self._teacher_rows)
        if self._teacher_rows is None:
            target_probs = target_logits.softmax(-1)[:, self._vocabulary if self._padding else slice(None)]
        else:
            target_probs = target_logits.sub_(last.normalisers[places, None]).exp_()
        outside = (1 - target_probs.sum(-1))[place_of]  # the chance of a token that the drafter lacks
        known, labels = (labels >= 0).float(), labels.clamp(min=0)

        draft_logprobs = logits.log_softmax(-1)
        ce = -(draft_logprobs.gather(1, labels) * known)[:, 0]
        draft_probs = draft_logprobs.exp_()
        excess = draft_probs - target_probs[place_of]
        l1 = torch.linalg.vector_norm(excess, 1, dim=-1) + outside
        slopes = excess.sign_().mul_(draft_probs)
        slopes.addcmul_(draft_probs, TERMS["ce"] / TERMS["l1"] * known - slopes.sum(-1, keepdim=True)).mul_(TERMS["l1"])
        return ce, l1, slopes.scatter_add_(1, labels, -TERMS["ce"] * known)
