"""The loads of `benchmarks.priced`, each with its rivals and its targets.

A run with SmolLM2 and 64 users takes minutes. So a load names only the stock settings that can be the best for it.
`dspark bench --priced` runs them all.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from dspark_plugin.commands.load import Cell


@dataclass(frozen=True, kw_only=True)
class Load:
    traffic: str
    users: int
    machine: str = "h100"
    rivals: Sequence[str] = ()
    """Plain decoding is always one. An engine leaves out those that it lacks."""
    drafter: str = "full"
    """`full`, `bundled` or `useless` for SmolLM2, or the name of a drafter for the tests' tiny target."""
    method: str = "dspark"
    domains: Sequence[str] = ("math", "code", "chat")
    temperature: float = 0
    context: int = 0
    new_tokens: int = 96
    requests: int = 15
    options: Mapping[str, object] = field(default_factory=dict)
    least_over_best: float = 0.99
    least_over_plain: float = 0.99

    @property
    def name(self) -> str:
        return f"{self.machine} {self.traffic} {self.users}"

    @property
    def is_tiny(self) -> bool:
        return self.drafter not in ("full", "bundled", "useless", "")

    @property
    def cell(self) -> Cell:
        return Cell(context=self.context, temperature=self.temperature, concurrency=self.users)


_mixed = partial(Load, traffic="mixed", least_over_best=1.0)
_tiny = partial(Load, traffic="tiny", drafter="drafter-markov", least_over_best=1.0)
_LONG_BLOCKS = "stock", "stock-3", "stock-adaptive"
_OVER_STOCK = (
    _mixed(users=1, rivals=(*_LONG_BLOCKS, "stock-topk", "stock-ngram-7", "stock-suffix-7"), least_over_best=1.08),
    _mixed(users=64, rivals=("stock-1", "stock-2", *_LONG_BLOCKS[1:]), least_over_best=1.10),
    _tiny(users=256, rivals=("stock-1", "stock-2", "stock-4", "stock", "stock-adaptive"), least_over_best=1.15),
    _mixed(users=1, machine="l4", rivals=("stock", "stock-suffix-7")),
    _tiny(users=64, machine="l4", rivals=("stock-3", "stock", "stock-adaptive")),
    _mixed(users=1, machine="sparse", rivals=("stock-1", "stock-2", "stock-adaptive")),
    _tiny(users=64, machine="sparse", rivals=("stock-3", "stock", "stock-adaptive")),
)

_plain = Load(traffic="policy-plain", users=1, drafter="drafter-markov", options={"policy": "plain"})
_weak = Load(traffic="tiny-weak", users=1, drafter="drafter-weak")
_NEVER_SLOWER = (
    *(replace(load, users=users) for load in (_plain, _weak) for users in (1, 64, 256)),
    replace(_weak, traffic="tiny-weak-sampled", users=256, temperature=0.7),
    *(Load(traffic="chat", users=users, domains=["chat"], requests=6) for users in (1, 64)),
    *(Load(traffic="useless", users=users, drafter="useless", requests=6) for users in (1, 64)),
    *(
        Load(traffic="sampled", users=users, temperature=0.7, rivals=["stock-sampled"] * (users == 1))
        for users in (1, 64)
    ),
    Load(traffic="long", users=1, context=4000, requests=3),
)

_quoting = partial(Load, drafter="bundled", new_tokens=128, requests=12)
_COPIERS = "stock", "stock-ngram-7", "stock-ngram-15", "stock-suffix-15"
_QUOTING = (
    _quoting(traffic="edits", users=1, domains=["edit"], rivals=_COPIERS, least_over_best=0.95),
    _quoting(traffic="quoting", users=1, domains=["edit", "rag", "math", "code"], rivals=_COPIERS, least_over_best=1.6),
)

_bundled = partial(Load, traffic="bundled", drafter="bundled")
_ANY_METHOD = "stock", "stock-ngram-7", "stock-suffix-7"
_TREES = (
    _bundled(users=1, rivals=_ANY_METHOD, least_over_best=1.3),
    _bundled(users=8, rivals=_ANY_METHOD, least_over_best=1.2),
    _bundled(users=1, machine="sparse", rivals=["plugin-chains"]),
    _bundled(traffic="bundled-sampled", users=1, temperature=0.7, rivals=["plugin-chains"], least_over_best=1.0),
    _quoting(traffic="documents", users=1, domains=["rag"], rivals=["plugin-chains"], least_over_best=1.0),
    *(_tiny(traffic="tiny-chains", users=users, rivals=["plugin-chains"], least_over_best=0.99) for users in (16, 64)),
)

_copies = partial(_quoting, method="copy", drafter="")
_COPIES_ALONE = (
    _copies(traffic="copies-edits", users=1, domains=["edit"], rivals=_COPIERS[1:], least_over_best=0.98),
    _copies(
        traffic="copies-quoting",
        users=64,
        domains=["edit", "rag", "math", "code"],
        rivals=("stock-ngram-1", "stock-ngram-3", "stock-suffix-3"),
        least_over_best=1.1,
    ),
    _copies(traffic="copies-chat", users=1, domains=["chat"], new_tokens=96, requests=6),
)

_MTP = Load(traffic="mtp", users=1, drafter="", method="mtp", rivals=("stock-1", "stock-2", "stock"), new_tokens=21)
_OTHER_DRAFTERS = tuple(
    Load(traffic=name, users=users, drafter=name, method=method, rivals=rivals)
    for name, method in (("dflash", "dflash"), ("dflash2", "dflash"), ("eagle3", "eagle3"))
    for users, rivals in ((1, ("stock-3", "stock")), (64, ("stock-1", "stock-3", "stock")))
)

LOADS = (*_OVER_STOCK, *_NEVER_SLOWER, *_QUOTING, *_TREES, *_COPIES_ALONE, *_OTHER_DRAFTERS, _MTP)
