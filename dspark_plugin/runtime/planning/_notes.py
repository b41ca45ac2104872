"""What the device notes of each block for the host. The host reads it once the block has been verified."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class NoteColumns:
    """A row of notes holds the drafter's confidence logits, and then the columns that are named here."""

    PER_LOOKUP = 3
    """The length of its match, its first token, and its slots before a stop token."""

    def __init__(self, block_size: int, lookups: int) -> None:
        self.chosen = block_size
        """The number of the lookup that filled the block from `drawn_slots` on, or `DRAFTER` if none did."""
        self.first_draft = block_size + 1
        self.drawn_slots = block_size + 2
        """The block's first slots, which hold the drafter's own tokens."""
        self.chosen_match = block_size + 3
        self.chosen_length = block_size + 4
        """Of the chosen lookup's proposal after those: the length of its match, and its slots before a stop token."""
        self.first_lookup = block_size + 5
        self.width = self.first_lookup + self.PER_LOOKUP * lookups

    @classmethod
    def of_width(cls, width: int, lookups: int) -> Self:
        return cls(width - cls(0, lookups).width, lookups)


class Notes(NamedTuple):
    """It is valid from the moment that the step's tokens are, until the ring of pinned memory comes round."""

    table: NDArray[np.float32]
    rows: NDArray[np.integer]
    """For each request of the engine's batch, its row of the table."""

    def of(self, places_in_batch: list[int] | NDArray[np.intp] | slice) -> NDArray[np.float32]:
        return self.table[self.rows[places_in_batch]]
