"""Finding a model's config and tensors, in a folder or on the hub. Weights are read only from safetensors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dspark_plugin.drafter._description import Description
from dspark_plugin.drafter._dialects import describe_config, dialect_of
from dspark_plugin.drafter._tensor_keys import Shapes, with_omitted_keys
from dspark_plugin.support import InputError, read_object

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MASK_FILE, _ADAPTER_CONFIG = "mask_embedding.pt", "adapter_config.json"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """A folder, a config file in one, or a hub id."""
    revision: str | None = None

    def description(self) -> Description:
        return describe_config(self.config(), self.config_path())

    def config(self, *, fetch: bool = True) -> dict[str, Any]:
        return self.settled(read_object(self.config_path()), fetch=fetch)

    def settled(self, config: dict[str, Any], *, fetch: bool = True) -> dict[str, Any]:
        """With what the tensors say of omitted keys. DeepSeek-V4's are never opened, so it is quick for that too."""
        if dialect_of(config) in (None, "deepseek-v4"):
            return config
        if self._has(_MASK_FILE, fetch=fetch):
            config = config | {"has_mask_file": True}
        return with_omitted_keys(config, lambda needed: self._shapes() if self.is_local or (fetch and needed) else {})

    def _has(self, filename: str, *, fetch: bool) -> bool:
        with suppress(InputError):
            return bool(Checkpoint(self.name).find(filename) if self.is_local else fetch and self.find(filename))
        return False

    def mask_vector(self, description: Description) -> Any:
        """From the file in which some trainers keep it. It is read as weights only."""
        import torch

        path = (Checkpoint(self.name) if self.is_local else self)._require(_MASK_FILE)
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
            saved = saved if isinstance(saved, dict) else {"embedding": saved}
            vector = saved["embedding"].reshape(-1)
        except Exception as error:  # torch raises many kinds for a damaged file
            raise InputError(f"{path} holds no 'embedding' ({type(error).__name__}). Fetch it again") from None
        if saved.get("per_position") or len(vector) != description.hidden_size:
            raise InputError(
                f"{path} holds {len(vector)} numbers or sets 'per_position', and the engines take one vector of "
                f"{description.hidden_size} for all slots. Export the drafter with one"
            )
        if (token := int(saved.get("mask_token_id", description.mask_token_id))) != description.mask_token_id:
            raise InputError(f"{path} is for the mask token {token}. Set 'mask_token_id' to that in config.json")
        return vector

    def base_of_adapter(self) -> str | None:
        """If this is a LoRA adapter, the model that it names, which may be empty."""
        if not self._has(_ADAPTER_CONFIG, fetch=True):
            return None
        return str(read_object(self._require(_ADAPTER_CONFIG)).get("base_model_name_or_path") or "")

    def _shapes(self) -> Shapes:
        """From the files' headers. Weights that are absent or damaged settle nothing, and are named when loaded."""
        try:
            from safetensors import safe_open

            own = Checkpoint(self.name) if self.is_local else self  # SGLang gives even a folder a revision
            shapes: dict[str, list[int]] = {}
            for path in own._weight_files():
                with _naming(path), safe_open(path, "numpy") as file:
                    shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except (ImportError, InputError):
            return {}
        return shapes

    def config_path(self) -> Path:
        path = self._local if self._local.is_file() else self.find("config.json")
        if (path is None or path.name == _ADAPTER_CONFIG) and (base := self.base_of_adapter()) is not None:
            raise InputError(
                f"{self.name} is a LoRA adapter for {base or 'a model that it does not name'}, and neither a whole "
                "model nor a drafter. Give that model as the target, and the adapter to `dspark train --lora`"
            )
        return path or self._require("config.json")

    @property
    def is_local(self) -> bool:
        return os.path.exists(self._local)

    @property
    def folder(self) -> str:
        """What Transformers loads: the folder, or the hub id."""
        return str(self._local.parent if self._local.is_file() else self._local) if self.is_local else self.name

    def has_weights(self) -> bool:
        """In safetensors. For a hub id, this may fetch them."""
        return bool(self.find(_INDEX) or self.find(_WEIGHTS))

    def tensors(self) -> dict[str, Any]:
        from safetensors.torch import load_file

        tensors: dict[str, Any] = {}
        for path in self._weight_files():
            with _naming(path):
                shard = load_file(path)
            if twice := sorted(shard.keys() & tensors.keys()):
                raise InputError(f"{path} repeats the tensor {twice[0]} of another shard. Save the checkpoint again")
            tensors |= shard
        return tensors

    @property
    def _local(self) -> Path:
        return Path(self.name).expanduser()

    def _weight_files(self) -> list[Path]:
        if whole := self.find(_WEIGHTS):
            return [whole]
        if not (index := self.find(_INDEX)):
            raise InputError(
                f"{self.name} has neither {_WEIGHTS} nor {_INDEX}. Pickled weights (.bin, .pt) are not read; "
                "convert them to safetensors"
            )
        shards = read_object(index).get("weight_map")
        names = set(map(str, shards.values())) if isinstance(shards, dict) else set()
        if not names or any(Path(name).name != name for name in names):
            raise InputError(f"{index} needs a 'weight_map' from tensors to files in the same folder")
        return [self._require(name) for name in sorted(names)]

    def _require(self, filename: str) -> Path:
        if not (path := self.find(filename)):
            raise InputError(f"{self.name} has no {filename}. Is the checkpoint complete?")
        return path

    def find(self, filename: str) -> Path | None:
        if not self.is_local:
            return self._download(filename)
        if self.revision is not None:
            raise InputError(f"{self.name} is on this machine, so it has no revision {self.revision!r}; leave that out")
        path = (self._local.parent if self._local.is_file() else self._local) / filename
        return path if os.path.isfile(path) else None  # `is_file` raises for a name that is too long

    def _download(self, filename: str) -> Path | None:
        if self.name.endswith(".json") or self.name.startswith(("/", ".", "~")):
            raise InputError(f"{self.name} is not a folder or a file. Check the path")
        try:
            from huggingface_hub import hf_hub_download
            from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
        except ImportError:
            raise InputError(f"{self.name} is not a folder. For a hub id: pip install huggingface-hub") from None

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except (OSError, ValueError, EntryNotFoundError) as error:
            # Offline, a file that is absent cannot be told from one that was never fetched.
            offline = isinstance(error, LocalEntryNotFoundError)
            if isinstance(error, EntryNotFoundError) and not (offline and filename == "config.json"):
                return None
            at = f" at revision {self.revision}" if self.revision else ""
            raise InputError(
                f"{self.name} is not a folder, and could not be fetched from the hub{at}: {str(error).splitlines()[0]}"
            ) from None


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (SafetensorError, OSError) as error:
        with path.open("rb") as file:
            pointer = file.read(24).startswith(b"version https://git-lfs")
        cause = (
            "is a Git LFS pointer. Run `git lfs pull`"
            if pointer
            else f"is truncated or damaged ({error}). Fetch it again"
        )
        raise InputError(f"{path} {cause}") from None
