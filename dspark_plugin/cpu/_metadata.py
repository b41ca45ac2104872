"""Checking that the attention metadata of a replay fits the graph that is replayed.

An engine builds that metadata before each replay, but the captured kernel keeps the scalars and the addresses that it
was given. A GPU's kernel then misreads what was laid out for other ones. Its twin on a CPU needs no such layout and
would give the right answer, so the stand-in compares the two.
"""

from collections.abc import Mapping

from torch import Tensor

from dspark_plugin.cpu._graph import kernel

_Frozen = tuple[tuple[str, object], ...]


class ReplayError(RuntimeError):
    """A graph is replayed with metadata that its kernels were not captured for."""


class MetadataCheck:
    """There is one for each builder of attention metadata."""

    def __init__(self) -> None:
        self._latest: _Frozen = ()
        self._is_unused = False

    def note(self, metadata: Mapping[str, object]) -> None:
        """Call whenever metadata is built, with the part of it that a capture would freeze."""
        self._latest, self._is_unused = tuple((name, _frozen(value)) for name, value in metadata.items()), True

    def launch(self) -> None:
        """Call where attention runs. A capture records the comparison, so that each replay makes it."""
        _compare(self, self._latest)
        self._is_unused = False  # in a capture, the comparison has not run


@kernel
def _compare(check: MetadataCheck, captured: _Frozen) -> None:
    # Metadata that an earlier pass has used is not this replay's. Some graphs are replayed with none built.
    is_unused, check._is_unused = check._is_unused, False
    if is_unused and check._latest != captured:
        then, now = dict(captured), dict(check._latest)
        differences = [
            f"{name} is {now.get(name)}, and was {then.get(name)} at capture"
            for name in then | now
            if then.get(name) != now.get(name)
        ]
        raise ReplayError(f"the attention metadata does not fit the graph: {'; '.join(differences)}")


def _frozen(value: object) -> object:
    """A graph keeps a tensor's address and layout, and reads its contents afresh."""
    if isinstance(value, Tensor):
        return f"a tensor at {value.data_ptr():#x} of shape {tuple(value.shape)} and strides {value.stride()}"
    return value
