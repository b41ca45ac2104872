"""A run's own files. Its folder is copied to servers, so the answers and the optimiser are kept in a private one."""

import io
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, Field

from dspark_plugin.commands.train._recipe import Recipe, flag
from dspark_plugin.support import (
    InputError,
    make_folder,
    read_object,
    remove_stale_parts,
    validate,
    without_header,
    write_bytes,
    write_object,
    writing,
)

_FORMAT, _VERSION = "dspark-training", 3

_WRITTEN = ("config.json", "model.safetensors", "README.md", "calibration.json", "training/summary.json")

Text = tuple[list[int], list[int]]
"""A prompt and its answer."""


class Run(BaseModel):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex, pattern=r"^[0-9a-f]{32}$")
    """The name of its private folder. Version 1 had none, and kept everything under `training/`."""
    recipe: Recipe
    shards: list[int] | None = None
    """Those to train on, once answering is over."""
    seconds: float = 0.0
    """Spent before the first step."""
    finished: bool = False
    keep_answers: bool = False
    """Whether its private folder stays once it has finished."""


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser()
        self._own = self.folder / "training"
        self._run, self.logs, self.summary = (self._own / name for name in ("run.json", "logs", "summary.json"))
        home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        self.private = Path(home).expanduser() / "dspark-plugin" / "training"
        """All runs' until `attach`, and then this one's."""

    def open(self, recipe: Recipe, *, has_requests: bool = False) -> Run:
        """The run to go on with, or a new one. It writes nothing."""
        if self.private.resolve().is_relative_to(self.folder.resolve()):
            raise InputError(
                f"{self.folder} would hold your prompts, which go to {self.private}. Name another folder, or set "
                "XDG_STATE_HOME to one outside it"
            )
        if not self._run.exists():
            if there := [name for name in _WRITTEN if (self.folder / name).exists()]:
                raise InputError(f"{self.folder} holds {there[0]}, which would be overwritten. Name a new folder")
            return Run(recipe=recipe)
        stored = read_object(self._run)
        run = validate(Run, without_header(stored, self._run, format=_FORMAT, version=_VERSION), self._run)
        if has_requests and stored.get("version") in (1, 2):  # their digest was of only some keys of each request
            run.recipe = run.recipe.model_copy(update={"prompts": recipe.prompts})
        if changed := [name for name, value in recipe if value != getattr(run.recipe, name)]:
            fix = (
                f"It has finished. Name a new folder, and to train this drafter further, add --init {self.folder}"
                if run.finished
                else f"Repeat its command to resume it ({self._run} has its options), or name a new folder"
            )
            raise InputError(f"{self.folder} holds a run with another {', '.join(map(flag, changed))}. {fix}")
        return run

    def attach(self, run: Run) -> None:
        self.private /= run.id

    def move_data_out(self, run: Run) -> bool:
        """Of a run of version 1, if this is one. It may be stopped at any point, and go on later."""
        files = [*self._own.glob("answers/[0-9]*.npy"), *self._own.glob("state.pt")]
        unfinished = [*self._own.glob("answers/.*.npy.*.partial"), *self._own.glob(".state.pt.*.partial")]
        if not (self._run.exists() and (files or unfinished)):
            return False
        self.save(run)
        for path in files:
            with path.open("rb") as source, writing(self._new_file(path.relative_to(self._own))) as copy:
                shutil.copyfileobj(source, copy)
            path.unlink()
        for path in unfinished:
            path.unlink()
        with suppress(OSError):
            (self._own / "answers").rmdir()
        return True

    def _new_file(self, name: str | Path) -> Path:
        make_folder(self.private.parent)
        self.private.mkdir(mode=0o700, exist_ok=True)
        self.private.chmod(0o700)  # it may have been copied from another machine
        make_folder((path := self.private / name).parent)
        return path

    @property
    def _state(self) -> Path:
        return self.private / "state.pt"

    def save(self, run: Run) -> None:
        write_object(
            make_folder(self._own) / self._run.name, {"format": _FORMAT, "version": _VERSION, **run.model_dump()}
        )

    def update(self, run: Run) -> None:
        """Save a run that has been saved before. A new one leaves nothing behind until its work starts."""
        if self._run.exists():
            self.save(run)

    def shards(self) -> list[int]:
        return sorted(int(path.stem) for path in self.private.glob("answers/[0-9]*.npy"))

    def add_shard(self, number: int, texts: list[Text]) -> None:
        """A row is a prompt's length, its answer's, and the tokens of both."""
        rows = np.zeros((len(texts), 2 + max((len(a) + len(b) for a, b in texts), default=0)), dtype=np.int32)
        for row, (prompt, answer) in zip(rows, texts, strict=True):
            row[: 2 + len(prompt) + len(answer)] = len(prompt), len(answer), *prompt, *answer
        np.save(content := io.BytesIO(), rows)
        write_bytes(self._new_file(f"answers/{number}.npy"), content.getvalue())

    def shard(self, number: int) -> Any:
        path = self.private / "answers" / f"{number}.npy"
        try:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(
                f"cannot read {path} ({error}). Give every start and every process of a run the same XDG_STATE_HOME, "
                "or train into a new folder"
            ) from None

    def save_state(self, state: dict[str, Any]) -> None:
        with writing(self._new_file("state.pt")) as file:
            torch.save(state, file)

    def load_state(self) -> dict[str, Any] | None:
        try:
            return torch.load(self._state, map_location="cpu", weights_only=True) if self._state.exists() else None
        except Exception as error:  # torch raises many kinds for a damaged file
            cause = type(error).__name__
            raise InputError(
                f"cannot read {self._state} ({cause}). Delete it to train again on the same answers"
            ) from None

    def drop_state(self) -> None:
        self._state.unlink(missing_ok=True)
        remove_stale_parts(self._state)

    def delete_private(self) -> None:
        try:
            shutil.rmtree(self.private)
        except OSError as error:
            raise InputError(
                f"{self.folder} is trained, but its prompts and answers in {self.private} cannot be deleted "
                f"({error.strerror or error}). Delete that folder yourself"
            ) from None


class Corpus:
    """The answers, read from disk as they are needed."""

    def __init__(self, store: Store, shards: list[int]) -> None:
        self._store, self._shards = store, shards
        self._ends = np.cumsum([0, *(len(store.shard(number)) for number in shards)])

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> Text:
        at = int(self._ends.searchsorted(index, side="right")) - 1
        return _text(self._store.shard(self._shards[at])[index - self._ends[at]].tolist())

    def __iter__(self) -> Iterator[Text]:
        return (_text(row) for number in self._shards for row in self._store.shard(number).tolist())


def _text(row: list[int]) -> Text:
    return row[2 : 2 + row[0]], row[2 + row[0] : 2 + row[0] + row[1]]


class Clock:
    """Seconds of a run, over all its starts."""

    def __init__(self, spent: float) -> None:
        self._start = time.monotonic() - spent

    def add(self, seconds: float) -> None:
        self._start -= seconds

    def __call__(self) -> float:
        return time.monotonic() - self._start
