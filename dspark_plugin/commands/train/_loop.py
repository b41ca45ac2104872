"""The steps of a run, with its logs and its saved state."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from dspark_plugin.commands.train._batches import Batch, examples_of, micro_batches, total_weight
from dspark_plugin.commands.train._initial import FROZEN
from dspark_plugin.commands.train._loss import TERMS, Student
from dspark_plugin.commands.train._optimiser import default_rate, optimisers, schedule
from dspark_plugin.commands.train._ranks import Ranks
from dspark_plugin.commands.train._recipe import Recipe
from dspark_plugin.commands.train._store import Clock, Corpus, Store
from dspark_plugin.support import InputError

_PROGRESS_SECONDS = 5
_FIRST_SAVE_SECONDS, _SAVE_SECONDS = 5, 300


class Loop:
    def __init__(self, student: Student, corpus: Corpus, recipe: Recipe, ranks: Ranks, store: Store) -> None:
        self.step, self.seconds = 0, 0.0
        self.losses: dict[str, float] = {}
        """Of the last step."""
        self._student, self._corpus, self._recipe, self._ranks, self._store = student, corpus, recipe, ranks, store
        self._optimisers = optimisers(student.drafter)
        if state := store.load_state():
            self.step, self.seconds, self.losses = state["step"], state["seconds"], state["losses"]
            student.load_state_dict(state["weights"], strict=False)
            for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
                optimiser.load_state_dict(saved)
        self._model = DistributedDataParallel(student, broadcast_buffers=False) if ranks.size > 1 else student
        width = student.drafter.description.hidden_size
        self._rate = recipe.learning_rate or default_rate(width, fine_tuning=bool(recipe.init))

    def run(self, seconds: float | None, progress: Callable[[str], None]) -> None:
        """Until the recipe's steps are done, or these seconds over all its starts, whichever is first."""
        clock, told, saved = Clock(self.seconds), -math.inf, self.seconds
        with self._logger(progress) as log:
            while (done := self._ranks.agreed(self._done(seconds))) < 1:
                self._take_step(rate := self._rate * schedule(done))
                self.step, self.seconds = self.step + 1, clock()
                log({f"loss/{name}": value for name, value in self.losses.items()} | {"learning_rate": rate})
                if self.seconds > told + _PROGRESS_SECONDS:
                    progress(
                        f"Step {self.step}, {done:.0%}: " + ", ".join(f"{k} {v:.4f}" for k, v in self.losses.items())
                    )
                    told = self.seconds
                if self.seconds - saved > min(max(saved / 4, _FIRST_SAVE_SECONDS), _SAVE_SECONDS):
                    self._save()
                    saved = self.seconds
        self._save()

    def _done(self, seconds: float | None) -> float:
        """A step that would end after the time is up is not begun, unless it is the first."""
        by_time = 0.0
        if seconds is not None and self.step:
            by_time = 1 if self.seconds * (1 + 1 / self.step) > seconds else self.seconds / seconds
        return max(self.step / (self._recipe.steps or math.inf), by_time)

    def _take_step(self, rate: float) -> None:
        ranks, device = self._ranks, self._student.feature_scale.device
        block_size, examples = (
            self._student.drafter.description.block_size,
            examples_of(self.step, self._corpus, self._recipe, self._student.teacher.window),
        )
        weight, terms = total_weight(examples, block_size), torch.zeros(len(TERMS), device=device)
        parts = list(micro_batches(examples[ranks.rank :: ranks.size], block_size))
        for part in parts:
            model = self._model
            with (
                model.no_sync()
                if isinstance(model, DistributedDataParallel) and part is not parts[-1]
                else nullcontext()
            ):
                with torch.autocast(
                    device.type, torch.bfloat16, enabled=self._student.drafter.lm_head.weight.dtype != torch.float32
                ):
                    loss, sums = model(Batch.of(part, block_size, device))
                (loss * ranks.size / weight).backward()  # the ranks' gradients are averaged
            terms += sums
        losses = dict(zip(TERMS, (ranks.summed(terms) / weight).tolist(), strict=True))
        self.losses = {"total": sum(TERMS[name] * value for name, value in losses.items()), **losses}
        if not torch.nn.utils.clip_grad_norm_(self._student.parameters(), 1.0).isfinite():
            raise InputError(
                f"training has diverged at step {self.step + 1}. Start again in a new folder, with a --learning-rate "
                f"under {self._rate:.1e} and a --dtype other than float16"
            )
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
            optimiser.zero_grad()
        self._student.restore_padding()

    def _save(self) -> None:
        if self._ranks.first:
            weights = {name: tensor for name, tensor in self._student.state_dict().items() if not name.endswith(FROZEN)}
            saved = {"weights": weights, "optimisers": [optimiser.state_dict() for optimiser in self._optimisers]}
            self._store.save_state({"step": self.step, "seconds": self.seconds, "losses": self.losses, **saved})

    @contextmanager
    def _logger(self, progress: Callable[[str], None]) -> Iterator[Callable[[dict[str, float]], Any]]:
        try:
            from tensorboardX import SummaryWriter
        except ImportError:
            progress("There will be no TensorBoard log. For one: pip install tensorboardX")
            yield lambda values: None
            return
        # Steps that a killed run took after its last save are dropped from the log.
        with SummaryWriter(
            str(self._store.logs), purge_step=self.step + 1, flush_secs=10, write_to_disk=self._ranks.first
        ) as writer:
            yield lambda values: [writer.add_scalar(name, value, self.step) for name, value in values.items()]
