"""The parts of SGLang's worker that the plugin replaces with subclasses of its own."""

from typing import Any

from dspark_plugin.runtime import Hook
from sglang_ext._paths import WORKER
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
RELIES_ON = (Hook(WORKER, " ".join(_SUBCLASSES)),)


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
