"""The parts of SGLang's DSpark worker that the plugin replaces with subclasses of its own, and the side they share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from dspark_plugin.runtime import Hook, swapped
from dspark_plugin.runtime.starting import hide_in_trees
from sglang_ext._paths import WORKER
from sglang_ext.worker._drafting import can_leave_requests_out, make_backlog
from sglang_ext.worker._epilogue import Epilogue
from sglang_ext.worker._layout import VerifyPlanner
from sglang_ext.worker._proposer import Proposer
from sglang_ext.worker._side import WorkerSide
from sglang_ext.worker._verifier import Executor, Injector, Observers

_SUBCLASSES: dict[str, type] = {
    "_proposer": Proposer,
    "_verify_planner": VerifyPlanner,
    "_verify_executor": Executor,
    "_verify_epilogue": Epilogue,
    "_kv_injector": Injector,
    "_observers": Observers,
}
RELIES_ON = (Hook(WORKER, " ".join(_SUBCLASSES)), Hook(WORKER, "_observe_acceptance"))


def extend_components(worker: Any) -> None:
    """Call before any graph is captured. A model's own subclass, such as Inkling's executor, stays under ours."""
    for name, subclass in _SUBCLASSES.items():
        if (component := getattr(worker, name)) is not None:
            own = type(component)
            component.__class__ = subclass if own in subclass.__bases__ else type(own.__name__, (subclass, own), {})
    worker._verify_executor.always_spreads_logits = bool(worker._observers._sts_collect_path)


def hand_to_components(worker: Any, side: WorkerSide | None) -> None:
    """With no side, they verify whole blocks as SGLang's own do."""
    for owner in (worker, *(getattr(worker, name) for name in _SUBCLASSES)):
        if owner is not None:
            owner.dspark = side


class BlockSide(WorkerSide):
    def __init__(self, worker: Any, args: Any, *, rows: int, copy_size: int) -> None:
        super().__init__(worker, args, rows=rows, copy_size=copy_size)
        planner = worker._verify_planner
        self.is_ragged, self.caps_whole_blocks = planner.schedules_verify_budget, not planner.is_compact_mode
        self.may_rest, self.may_exclude_requests = can_leave_requests_out(worker), not worker._sharded_accept
        self.block_offsets = worker._block_pos_offsets
        """Those of a whole block's window. A step of another width swaps out the worker's own."""
        if 1 in self.widths:
            self.backlog = make_backlog(worker, args, self.device.clock)

    def attach(self) -> None:
        hand_to_components(self.worker, self)
        self.worker._verify_planner.take_plans()

    @property
    def budget_is_pinned(self) -> bool:
        budgets = self.worker._verify_planner._budget_planner
        return budgets is not None and budgets.forced_budget_frac is not None

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        with (
            swapped(self.worker, "_observe_acceptance", lambda **_: None),
            swapped(self.worker._observers, "observe_verify_step", lambda **_: None),
            swapped(self.worker._verify_executor, "always_spreads_logits", True),
        ):
            yield

    @contextmanager
    def recording(self, drafts: list[list[int]] | None, record: Callable[[Tensor, Tensor], None]) -> Iterator[None]:
        executor, proposer = self.worker._verify_executor, self.worker._proposer
        propose, accept = proposer.propose, executor.accept_and_finalize

        def given_proposal(**given: Any) -> Any:
            proposal = propose(**given)
            if drafts is not None and not self._verifies_trees:
                tokens = proposal.draft_block.draft_tokens
                tokens.copy_(tokens.new_tensor(drafts)[:, : tokens.shape[1]])
            return proposal

        def given_trees(choose: Callable[..., Tensor], *given: Any) -> Tensor:
            trees = choose(*given)
            return trees if drafts is None else hide_in_trees(trees, drafts)

        def recorded_accept(**given: Any) -> Any:
            inputs, logits = given["verify_ids_2d"], given["target_logits"]
            if not (self.trees and self._verifies_trees):
                record(inputs, logits)
                return accept(**given)
            logits = logits.clone()  # the sampler overwrites them
            accepted, rows = accept(**given), self.trees.paths.rows
            record(inputs.view(-1)[rows], logits[rows.view(-1)])
            return accepted

        with (
            swapped(proposer, "propose", given_proposal),
            swapped(executor, "accept_and_finalize", recorded_accept),
            swapped(self.trees, "choose", partial(given_trees, self.trees.choose)) if self.trees else nullcontext(),
        ):
            yield

    @property
    def _verifies_trees(self) -> bool:
        return self.step is not None and self.step.planned.plan.tree is not None
