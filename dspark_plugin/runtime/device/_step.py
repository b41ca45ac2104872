"""The device step: from the sources' proposals to each request's block, its chances, and notes for the host.

It launches one kernel, and whatever the lookups launch. It allocates nothing, and copies only inputs that change.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import ProcessGroup

from dspark_plugin.runtime.device import kernels
from dspark_plugin.runtime.device._buffers import DeviceGuard, HostRing, Mirror, copy_to_device
from dspark_plugin.runtime.device._clock import StepClock
from dspark_plugin.runtime.device._lookups import LOOKUPS, Texts
from dspark_plugin.runtime.planning import FIRST_SHIFT, NoteColumns, Notes, StepPlan
from dspark_plugin.scheduler import Plan
from dspark_plugin.scheduler.confidence import COPY, Kind


class DrafterOutput(NamedTuple):
    """Both are [at least the requests, the slots that it filled]. The rows of requests that rest are not read."""

    tokens: Tensor
    confidences: Tensor
    """Of float32, before calibration."""
    are_logits: bool


class DeviceStep:
    def __init__(
        self,
        *,
        block_size: int,
        copy_size: int,
        rows: int,
        vocab_size: int,
        steps_in_flight: int,
        device: torch.device,
        ranks: ProcessGroup | None = None,
    ) -> None:
        """The engine has so many `rows` for requests. `ranks` are those that share each step, if there are several."""
        self.clock, self.guard = StepClock(steps_in_flight, device), DeviceGuard()
        self.vocab_size, self.ranks = vocab_size, ranks
        self._kernels = kernels.for_device(device)
        self._lookups = {name: lookup(rows, device) for name, lookup in LOOKUPS.items()} if copy_size else {}
        lookups, slots = len(self._lookups), max(block_size, copy_size)
        self._columns = NoteColumns(block_size, lookups)

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self._matched = zeros(max(lookups, 1), block_size + 1, rows, dtype=torch.int32)
        self._proposals = zeros(max(lookups, 1), block_size + 1, rows, slots, dtype=torch.int32)
        self._stop_tokens = zeros(rows, kernels.STOP_TOKENS, dtype=torch.int32).fill_(-1)
        self._scales_and_biases = Mirror(zeros(lookups + 1, len(Kind), 2, slots))
        self._request_inputs = Mirror(zeros(rows, FIRST_SHIFT + lookups + 1))
        self._no_drafts = DrafterOutput(zeros(rows, block_size, dtype=torch.int64), zeros(rows, block_size), True)
        self._notes = zeros(rows, self._columns.width)
        self.drawn_slots = self._notes[:, self._columns.drawn_slots].fill_(block_size)
        """[rows]: the first slots of each request's block, which hold the drafter's own tokens."""
        self._notes_ring, self._notes_are_stale = HostRing(steps_in_flight, self._notes), False

    def admit(self, stop_tokens: Mapping[int, Iterable[int | None]]) -> None:
        """Give rows to new requests, each with the tokens that end it. A proposal stops before the first of those."""
        if not (self._lookups and stop_tokens):
            return
        table = np.full((len(stop_tokens), 1 + kernels.STOP_TOKENS), -1)
        for line, (row, tokens) in zip(table, stop_tokens.items(), strict=True):
            known = (token for token in tokens if token is not None and 0 <= token < self.vocab_size)
            own = [row, *islice(known, kernels.STOP_TOKENS)]  # a proposal may run past others, which only wastes slots
            line[: len(own)] = own
        with self.guard:
            on_device = copy_to_device(self._stop_tokens.new_empty(table.shape, dtype=torch.int64), table)
            self._stop_tokens.index_copy_(0, on_device[:, 0], on_device[:, 1:].int())
            for lookup in self._lookups.values():
                lookup.forget(on_device[:, 0])

    def make_blocks(
        self,
        step: StepPlan,
        ids: Sequence[Hashable],
        texts: Texts,
        drafter: DrafterOutput | None,
        *,
        tokens: Tensor,
        chances: Tensor,
        chances_by_row: bool,
        ranks_by_chances: bool = False,
    ) -> None:
        """Fill [requests, any width] `tokens` and `chances`. With a width of 0, the lookups are only scored.

        `ids` give the order of the engine's batch, and `tokens` may be the drafter's own. With `ranks_by_chances`, the
        engine relies on all ranks having the same chances.
        """
        plan, requests = step.plan, len(ids)
        lookup_slots = plan.lookup_slots if tokens.shape[1] else 0
        agreement = None
        if self.ranks is not None and drafter is not None and (lookup_slots or ranks_by_chances):
            # Ranks can differ in a confidence's last bit, and must still choose alike. All else that the choice reads
            # is the same on every rank. The broadcast runs on the group's own stream, beside the lookups.
            confidences = drafter.confidences[:requests]
            agreement = torch.distributed.broadcast(confidences, group=self.ranks, group_src=0, async_op=True)
        running_lookups, self._notes_are_stale = None, True
        with self.guard:
            self._send_inputs(step, ids)
            drafts = self._no_drafts.tokens[:, :0] if drafter is None else drafter.tokens
            running_lookups = self._look_up(plan.lookups, texts, drafts) if plan.lookups else 0
        if agreement is not None:
            agreement.wait()  # on a GPU this makes the stream wait, and not the host
        with self.guard:
            if running_lookups is None:
                return self._keep_the_drafters(plan, drafter, texts.rows, tokens)
            self._kernels.choose_blocks(
                *(drafter or self._no_drafts),
                drafter is not None,
                self._matched,
                self._proposals,
                running_lookups,
                lookup_slots,
                self._stop_tokens,
                self.vocab_size,
                self._scales_and_biases.tensor,
                self._request_inputs.tensor,
                float(np.float32(plan.slot_price)),  # as it reaches the other ranks
                texts.rows,
                tokens,
                chances,
                chances_by_row,
                self._notes,
            )
            self._notes_are_stale = False
        if self._notes_are_stale:
            self._keep_the_drafters(plan, drafter, texts.rows, tokens)
        return None

    @property
    def request_inputs(self) -> Tensor:
        """Those of the last `make_blocks`."""
        return self._request_inputs.tensor

    def copies(self, plan: Plan) -> tuple[bool, Tensor, Tensor, Tensor]:
        """Of the last `make_blocks`: whether it searched for copies, their matches and tokens, and the stop tokens."""
        number = list(self._lookups).index(COPY) if COPY in plan.lookups else 0
        return COPY in plan.lookups, self._matched[number], self._proposals[number], self._stop_tokens

    def send_notes(self, rows: NDArray[np.integer]) -> Notes | None:
        """Start to copy the notes of these rows' blocks, unless making them failed.

        Call it ahead of the copy of the step's tokens.
        """
        if self._notes_are_stale:
            return None
        listed = rows.tolist()
        first = min(listed)
        return Notes(self._notes_ring.send(self._notes[first : max(listed) + 1]), rows - first)

    def _send_inputs(self, step: StepPlan, ids: Sequence[Hashable]) -> None:
        tables, inputs = step.scales_and_biases, step.request_inputs
        assert tables is not None
        assert inputs is not None
        if ids != step.ids:
            places = dict(zip(step.ids, range(len(ids)), strict=True))
            inputs = inputs[[*map(places.__getitem__, ids)]]
        if not step.follows_on:  # the engine may have slept, and its buffers do not outlast every kind of sleep
            self._scales_and_biases.forget()
            self._request_inputs.forget()
        self._scales_and_biases.update(tables)
        self._request_inputs.update(inputs)

    def _look_up(self, names: Sequence[str], texts: Texts, drafts: Tensor) -> int:
        """Returns a bit for each lookup that has run."""
        bits, requests = 0, len(texts.rows)
        with self.clock.looking_up(len(names)):
            for number, (name, lookup) in enumerate(self._lookups.items()):
                if name in names:
                    matched, tokens = self._matched[number, :, :requests], self._proposals[number, :, :requests]
                    lookup.propose_after(texts, drafts, matched, tokens)
                    bits |= 1 << number
        return bits

    def _keep_the_drafters(self, plan: Plan, drafter: DrafterOutput | None, rows: Tensor, tokens: Tensor) -> None:
        """After a failure, propose the drafter's block or token 0. The target verifies it, so output stays exact."""
        drafter = None if plan.resting else drafter
        drafted = 0 if drafter is None else min(drafter.tokens.shape[1], tokens.shape[1])
        if drafter is not None:
            tokens[:, :drafted] = drafter.tokens[: len(tokens), :drafted]
        tokens[:, drafted:] = 0
        self.drawn_slots.index_fill_(0, rows.long(), drafted)
