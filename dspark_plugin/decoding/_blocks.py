"""The engines' device step, for the reference decoder. It runs on the host, wherever the models are."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dspark_plugin.runtime.device import DeviceStep, DrafterOutput, Texts
from dspark_plugin.runtime.planning import NoteColumns, StepPlan
from dspark_plugin.scheduler import Abilities

_HOST = torch.device("cpu")


class Blocks(NamedTuple):
    """Each has an entry for each request."""

    tokens: list[list[int]]
    chances: NDArray[np.float32]
    filled_slots: NDArray[np.intp]
    drawn_slots: NDArray[np.intp]
    """The first slots, which hold the drafter's own tokens."""
    notes: NDArray[np.float32]


class BlockMaker:
    def __init__(self, abilities: Abilities, stop_tokens: Sequence[Collection[int]], vocab_size: int) -> None:
        """Each request of the batch has the row of its `stop_tokens`."""
        self.abilities = abilities
        sizes = {"block_size": abilities.block_size, "copy_size": abilities.copy_size, "vocab_size": vocab_size}
        self.step = DeviceStep(**sizes, rows=len(stop_tokens), steps_in_flight=1, device=_HOST, ranks=None)
        self.step.admit(dict(enumerate(stop_tokens)))

    def __call__(
        self, step: StepPlan, texts: dict[int, list[int]], drafts: Tensor, confidence_logits: Tensor
    ) -> Blocks:
        """`texts` are by row, for the requests that are still live."""
        abilities, rows = self.abilities, torch.tensor(list(texts))
        by_row = [torch.tensor(texts.get(row, []), dtype=torch.int32) for row in range(max(texts) + 1)]
        history, lengths = pad_sequence(by_row, batch_first=True), torch.tensor(list(map(len, by_row)))
        width = max(step.plan.lookup_slots, abilities.block_size)
        tokens, chances = torch.zeros(len(rows), width, dtype=torch.int64), torch.zeros(len(rows), width)
        drafter = DrafterOutput(drafts.cpu(), confidence_logits.float().cpu(), are_logits=True)
        own_texts = Texts(history, rows, lengths, lengths_by_row=True, missing_tokens=0, longest=history.shape[1])
        self.step.make_blocks(step, step.ids, own_texts, drafter, tokens=tokens, chances=chances, chances_by_row=False)
        if (sent := self.step.send_notes(rows.numpy())) is None:
            raise RuntimeError("The device step failed, for the reason that was just logged.")
        notes = sent.of(slice(None))
        columns = NoteColumns(abilities.block_size, len(abilities.usable_lookups))
        drawn, looked_up = notes[:, [columns.drawn_slots, columns.chosen_length]].astype(np.intp).T
        return Blocks(tokens.tolist(), chances.numpy(), np.minimum(drawn + looked_up, width), drawn, notes)
