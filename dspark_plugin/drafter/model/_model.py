"""The drafter: the one definition of the model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from dspark_plugin.drafter._description import Backbone, Description
from dspark_plugin.drafter.model._heads import ConfidenceHead, sequential_head
from dspark_plugin.drafter.model._layers import KeysValues, Qwen3Layer, decoder_layer, norm, rotary_embedding


@dataclass(frozen=True)
class Block:
    tokens: Tensor  # [batch, block_size], in the target's vocabulary
    logits: Tensor  # [batch, block_size, draft vocabulary], after the sequential head
    confidence_logits: Tensor | None  # [batch, block_size]; None without a confidence head


def taps_in(hidden_states: Sequence[Tensor], layers: Iterable[int]) -> Tensor:
    """Those layers' outputs, side by side, from the `hidden_states` that Transformers returns for a target.

    DeepSeek-V4 has several residual streams, and the engines hand a drafter their mean.
    """
    outputs = [hidden_states[layer + 1] for layer in layers]
    return torch.cat([output.mean(dim=2) if output.dim() == 4 else output for output in outputs], dim=-1)


class Drafter(nn.Module):
    d2t: Tensor | None
    """With a reduced vocabulary: draft id i is the target's id i + d2t[i]."""
    mask_embedding: Tensor | None

    def __init__(self, description: Description) -> None:
        super().__init__()
        assert description.backbone is not None
        self.description = description
        backbone, width = description.backbone, description.hidden_size
        self.embed_tokens = nn.Embedding(description.vocab_size, width)
        self.fc = nn.Linear(len(description.target_layer_ids) * description.target_hidden_size, width, bias=False)
        self.hidden_norm = norm(backbone, width)
        self.layers = nn.ModuleList(decoder_layer(backbone, width) for _ in range(backbone.num_hidden_layers))
        self.norm = norm(backbone, width)
        self.lm_head = nn.Linear(width, description.draft_vocab_size, bias=False)
        self.markov_head = sequential_head(description)
        self.confidence_head = ConfidenceHead(description) if description.enable_confidence_head else None
        reduced = description.draft_vocab_size < description.vocab_size
        self.register_buffer("d2t", torch.zeros(description.draft_vocab_size, dtype=torch.long) if reduced else None)
        self.register_buffer("mask_embedding", torch.zeros(width) if description.has_mask_file else None, False)
        with torch.device("cpu"):  # its table is computed, not loaded, so it must be real even in an empty model
            self.rotary_emb = rotary_embedding(backbone, width)

    @property
    def _backbone(self) -> Backbone:
        return cast(Backbone, self.description.backbone)

    def read_as(self, description: Description) -> None:
        """The same weights under another config, which may differ in all that gives no tensor its shape."""
        self.description = description
        self.rotary_emb = rotary_embedding(self._backbone, description.hidden_size).to(self.fc.weight.device)
        for layer in self.layers:
            cast(Qwen3Layer, layer).self_attn.interleaved = not self._backbone.is_neox_style

    def features(self, hidden_states: Sequence[Tensor]) -> Tensor:
        """The taps, side by side, from the `hidden_states` that Transformers returns for the target."""
        return taps_in(hidden_states, self.description.target_layer_ids)

    def context(self, features: Tensor, positions: Tensor) -> list[KeysValues]:
        """Each layer's keys and values for [batch, tokens, taps * target width] features."""
        states = self.hidden_norm(self.fc(features))
        rotation = self.rotary_emb(states, positions)
        return [cast(Qwen3Layer, layer).self_attn.keys_values(states, rotation) for layer in self.layers]

    def forward(
        self,
        anchors: Tensor,  # [batch] token ids, or [batch, blocks] where several blocks share a context
        anchor_positions: Tensor,  # the same shape
        context: Sequence[KeysValues],
        context_positions: Tensor,  # [batch, tokens]; negative for padding
    ) -> Tensor:
        """[*anchors.shape, rows, width], in one pass. The last `block_size` rows are the slots."""
        rows = self.description.block_size + (not self.description.sample_from_anchor)
        tokens = torch.full((*anchors.shape, rows), self.description.mask_token_id, device=anchors.device)
        tokens[..., 0] = anchors
        positions = (anchor_positions[..., None] + torch.arange(rows, device=anchors.device)).flatten(1)
        states = self.embed_tokens(tokens.flatten(1))
        if self.mask_embedding is not None:
            states = self.mask_embedding.where(tokens.flatten(1)[..., None] == self.description.mask_token_id, states)
        if self._backbone.family == "gemma4":
            states = states * states.new_full((), self.description.hidden_size**0.5)
        rotation = self.rotary_emb(states, positions)
        for layer, keys_values, window, causal in zip(
            self.layers, context, self._backbone.windows, self._backbone.causal, strict=True
        ):
            visible = self._visible(positions, rows, context_positions, window, causal)
            states = layer(states, rotation, keys_values, visible)
        return self.norm(states).view(*tokens.shape, -1)

    def _visible(
        self, positions: Tensor, rows: int, context_positions: Tensor, window: int | None, causal: bool
    ) -> Tensor:
        """A row sees the context before its anchor, and its own block."""
        blocks = torch.arange(positions.shape[1], device=positions.device) // rows
        anchors, queries = positions[:, blocks * rows, None], positions[..., None]
        known = (context_positions[:, None] >= 0) & (context_positions[:, None] < anchors)
        keys = torch.cat([context_positions, positions], dim=1)[:, None]
        visible = torch.cat([known, (blocks[:, None] == blocks).expand(len(positions), -1, -1)], dim=2)
        if causal:
            visible = visible & (keys <= queries)
        if window is not None:
            near = keys >= anchors - window if self._backbone.window_from_anchor else (keys - queries).abs() < window
            visible = visible & near
        return visible[:, None]

    def base_logits(self, hidden: Tensor, rows: Tensor | None = None) -> Tensor:
        """`rows` are some of the LM head's, to use in place of them all."""
        logits = self.lm_head(hidden) if rows is None else hidden @ rows.T
        cap = self._backbone.final_logit_softcapping
        return logits if cap is None else torch.tanh(logits / cap) * cap

    def draft(self, hidden: Tensor, anchors: Tensor, choose: Callable[[Tensor], Tensor] | None = None) -> Block:
        """Fill the slots left to right. `choose` picks [batch] draft ids from a slot's logits; by default the best."""
        tokens, logits, embeddings, state = [anchors], [], [], None
        if self.markov_head is not None and self.description.head_reads_anchor:
            _, state = self.markov_head.mix(self.markov_head.markov_w1(anchors), hidden[:, 0], None)
        hidden = hidden[:, -self.description.block_size :]
        for slot_hidden, slot_logits in zip(hidden.unbind(1), self.base_logits(hidden).unbind(1), strict=True):
            if self.markov_head is not None:
                embeddings.append(self.markov_head.markov_w1(tokens[-1]))
                mixed, state = self.markov_head.mix(embeddings[-1], slot_hidden, state)
                slot_logits = slot_logits + self.markov_head.markov_w2(mixed)
            logits.append(slot_logits)
            tokens.append(self.target_ids(slot_logits.argmax(-1) if choose is None else choose(slot_logits)))
        confidence_logits = None
        if self.confidence_head is not None:
            confidence_logits = self.confidence_head(hidden, torch.stack(embeddings, dim=1) if embeddings else None)
        return Block(torch.stack(tokens[1:], dim=1), torch.stack(logits, dim=1), confidence_logits)

    def follow(self, hidden: Tensor, previous: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Teacher forcing, given the [blocks, block_size] tokens before the slots.

        Returns the slots' states, `markov_w2`'s input, and the confidence logits.
        """
        slots, embeddings, mixed = hidden[:, -self.description.block_size :], None, None
        if (head := self.markov_head) is not None:
            embeddings, state, steps = head.markov_w1(previous), None, []
            if self.description.head_reads_anchor:
                _, state = head.mix(embeddings[:, 0], hidden[:, 0], None)
            for embedding, slot in zip(embeddings.unbind(1), slots.unbind(1), strict=True):
                step, state = head.mix(embedding, slot, state)
                steps.append(step)
            mixed = torch.stack(steps, dim=1)
        return slots, mixed, None if self.confidence_head is None else self.confidence_head(slots, embeddings)

    def target_ids(self, draft_ids: Tensor) -> Tensor:
        return draft_ids if self.d2t is None else draft_ids + self.d2t[draft_ids]
