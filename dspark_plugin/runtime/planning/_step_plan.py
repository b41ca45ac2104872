"""A planned step: all that a worker needs to carry it out."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.runtime.planning._batch import SharedStep
from dspark_plugin.runtime.planning._offer import Offer
from dspark_plugin.runtime.planning._shortlist import CHANGES_PER_STEP
from dspark_plugin.scheduler import Abilities, Plan
from dspark_plugin.scheduler.confidence import Kind, NodeCalibration
from dspark_plugin.scheduler.cost import StepSample

KIND, DRAFTED, FIRST_SHIFT = range(3)
"""The columns of `StepPlan.request_inputs`."""
_PLAN_NUMBERS = 12
_NODE_WEIGHTS = NodeCalibration().weights
_HEADER = _PLAN_NUMBERS + 2 * CHANGES_PER_STEP + _NODE_WEIGHTS.size


@dataclass(slots=True, kw_only=True)
class StepPlan:
    plan: Plan
    ids: Sequence[Hashable]
    scales_and_biases: NDArray[np.float32] | None = None
    """[sources, kinds, 2, slots]: each source's calibration, with the drafter last. None if no source runs."""
    request_inputs: NDArray[np.float32] | None = None
    """[requests, 2 + sources]: each request's kind, whether the drafter runs for it, and its shift for each source."""
    node_weights: NDArray[np.float32] | None = None
    """In a step with trees, the calibration of their nodes."""
    slots: tuple[int, ...] = ()
    """For each request, the most drafts that go through the target. An engine that holds more must cut them."""
    has_notes: bool = False
    """The device has notes on the blocks that this step verifies."""
    follows_on: bool = True
    drops_upkeep: bool = False
    """No request of the step will ever get the drafter's drafts, so its cache need not be written."""
    goes_back: bool = False
    """Before this step, every rank returns to the drafter that ran before the last swap."""
    shortlist_changes: NDArray[np.intp] | None = None
    """[any, 2]: shared places of the shortlist, and their new tokens."""
    sample: StepSample | None = None
    """What the step's time will be a sample of, if anything learns from it."""
    offer: Offer | None = None
    """For the planner's own use. It stays in the planner's process."""
    wish: SharedStep | None = None
    """Where ranks share their steps, what this one would have done alone."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SENT_TO_WORKERS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(**state)  # type: ignore[misc]

    @staticmethod
    def array_size(requests: int, abilities: Abilities) -> int:
        return _HEADER + sum(map(math.prod, _input_shapes(requests, abilities)))

    def to_array(self, abilities: Abilities) -> NDArray[np.float32]:
        """For ranks that have a scheduler of their own, and so know the batch. Its size follows from that."""
        plan, array = self.plan, np.zeros(self.array_size(len(self.ids), abilities), np.float32)
        lookup_bits = sum([1 << abilities.lookups.index(name) for name in plan.lookups])
        length, max_requests = -1 if plan.length is None else plan.length, plan.max_requests or 0
        light_pass = abilities.light_passes.index(plan.light_pass) if plan.light_pass else -1
        tree = abilities.trees.index(plan.tree) if plan.tree else -1
        changes = np.zeros(0) if self.shortlist_changes is None else self.shortlist_changes.ravel()
        numbers = plan.budget, length, plan.draft, lookup_bits, plan.lookup_slots, max_requests, light_pass, tree
        more = plan.admits_dormant, len(changes), self.goes_back, plan.slot_price
        array[: _PLAN_NUMBERS + len(changes)] = *numbers, *more, *changes
        if self.node_weights is not None:
            array[_HEADER - _NODE_WEIGHTS.size : _HEADER] = self.node_weights.ravel()
        if self.scales_and_biases is not None and self.request_inputs is not None:
            np.concatenate([self.scales_and_biases.ravel(), self.request_inputs.ravel()], out=array[_HEADER:])
        return array

    @classmethod
    def from_array(cls, array: NDArray[np.float32], ids: Sequence[Hashable], abilities: Abilities) -> Self:
        *whole_numbers, goes_back, slot_price = array[:_PLAN_NUMBERS].tolist()
        budget, length, draft, lookup_bits, lookup_slots, max_requests, light_pass, tree, dormant, changed = map(
            int, whole_numbers
        )
        changes = array[_PLAN_NUMBERS:][:changed].astype(np.intp).reshape(-1, 2) if changed else None
        tables_shape, inputs_shape = _input_shapes(len(ids), abilities)
        tables, inputs = np.split(array[_HEADER:], [math.prod(tables_shape)])
        inputs = inputs.reshape(inputs_shape)
        plan = Plan(
            budget=budget,
            length=None if length < 0 else length,
            draft=bool(draft),
            light_pass=None if light_pass < 0 else abilities.light_passes[light_pass],
            tree=None if tree < 0 else abilities.trees[tree],
            admits_dormant=bool(dormant),
            resting=frozenset(compress(ids, inputs[:, DRAFTED] == 0) if draft else ()),
            lookups=tuple([name for number, name in enumerate(abilities.lookups) if lookup_bits >> number & 1]),
            lookup_slots=lookup_slots,
            slot_price=slot_price,
            max_requests=max_requests or None,
        )
        return cls(
            plan=plan,
            ids=ids,
            scales_and_biases=tables.reshape(tables_shape),
            request_inputs=inputs,
            node_weights=array[_HEADER - _NODE_WEIGHTS.size : _HEADER].reshape(_NODE_WEIGHTS.shape),
            goes_back=bool(goes_back),
            shortlist_changes=changes,
        )


_SENT_TO_WORKERS = [field.name for field in fields(StepPlan) if field.name not in ("offer", "slots", "wish")]


def _input_shapes(requests: int, abilities: Abilities) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sources = len(abilities.usable_lookups) + 1
    return (sources, len(Kind), 2, abilities.max_draft_length), (requests, FIRST_SHIFT + sources)
