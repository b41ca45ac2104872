"""Letting several processes share a machine in turns of a quarter of a second, each on a clock of its own.

A shared machine's speed can halve and recover within seconds. Whole runs, one after another, then differ
by more than what is being measured; runs that are interleaved this finely meet the same machine.
"""

import multiprocessing
import time

_TURN_SECONDS = 0.25
_HANDOVER_SECONDS = 0.01  # for the last holder's threads to stop spinning


class Turns:
    me = 0
    """Each process sets this on its own copy."""

    def __init__(self, arms: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._changed = context.Condition()
        self._running = context.Array("b", arms, lock=False)
        self._used = context.Array("d", arms, lock=False)
        self._holder, self._since = context.Value("i", -1, lock=False), context.Value("d", 0.0, lock=False)

    def start(self) -> None:
        """Begin a round that every arm takes part in."""
        with self._changed:
            self._running[:] = [1] * len(self._running)
            self._give_to(0)

    def now(self) -> float:
        """The seconds that this arm has had."""
        running = time.perf_counter() - self._since.value if self._holder.value == self.me else 0
        return self._used[self.me] + running

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._holder.value == self.me or not self._running[self.me])
            if self._holder.value == self.me:
                time.sleep(_HANDOVER_SECONDS)
                self._since.value = time.perf_counter()

    def between_steps(self) -> None:
        if self._holder.value == self.me and time.perf_counter() - self._since.value > _TURN_SECONDS:
            self._pass_on()
            self.wait()

    def finish(self) -> None:
        self._running[self.me] = 0
        self._pass_on()

    def _pass_on(self) -> None:
        with self._changed:
            if self._holder.value == self.me:
                self._used[self.me] = self.now()
                order = [(self.me + ahead) % len(self._running) for ahead in range(1, len(self._running) + 1)]
                self._give_to(next((arm_number for arm_number in order if self._running[arm_number]), -1))
            self._changed.notify_all()

    def _give_to(self, arm_number: int) -> None:
        self._holder.value, self._since.value = arm_number, time.perf_counter()
        self._changed.notify_all()
