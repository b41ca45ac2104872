"""Writing a trained drafter as a checkpoint that the engines serve, with its model card."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from dspark_plugin import __version__
from dspark_plugin.commands.train._initial import FROZEN
from dspark_plugin.commands.train._loss import Student
from dspark_plugin.commands.train._recipe import Recipe
from dspark_plugin.drafter import Description, describe_config
from dspark_plugin.drafter.model import padded_heads
from dspark_plugin.support import write_bytes, write_object, writing

_MAY_MEMORISE = (
    "These weights were trained on prompts and on the target's answers to them. Weights can memorise such text and "
    "give parts of it away, so share this drafter only with those who may read those prompts and answers."
)


def save_drafter(
    folder: Path, student: Student, config: dict[str, Any], recipe: Recipe, *, embeddings: bool
) -> Description:
    """An engine lends the target's embedding and LM head to a checkpoint that has none, but cannot reduce the head."""
    drafter = student.drafter
    tensors = drafter.state_dict() | {"fc.weight": drafter.fc.weight.detach() * student.feature_scale}
    if recipe.pad_vocab:
        tensors = _padded(tensors, student)
        config = {key: value + 1 if key == "markov_rank" else value for key, value in config.items()}
        del config["draft_vocab_size"]
    for name in () if embeddings else FROZEN[: 1 if "d2t" in tensors else 2]:
        del tensors[name]
    tensors = {
        name: tensor.to("cpu", torch.bfloat16 if tensor.is_floating_point() else tensor.dtype, copy=True).contiguous()
        for name, tensor in tensors.items()
    }
    if drafter.mask_embedding is not None:
        with writing(folder / "mask_embedding.pt") as file:
            torch.save(
                {"mask_token_id": drafter.description.mask_token_id, "embedding": drafter.mask_embedding.cpu()}, file
            )
    # The weights were loaded with the one added to their norms, and the file shows by itself whether there is a mask's.
    config = {key: value for key, value in config.items() if key not in ("use_gemma_norm", "has_mask_file")}
    write_bytes(folder / "model.safetensors", save(tensors, metadata={"format": "pt"}))
    write_object(folder / "config.json", config)
    return describe_config(config, str(folder))


def _padded(tensors: dict[str, Tensor], student: Student) -> dict[str, Tensor]:
    """The same law over the target's whole vocabulary."""
    kept = student.drafter.target_ids(torch.arange(len(tensors["d2t"]), device=tensors["d2t"].device))
    every = torch.arange(student.drafter.description.vocab_size, device=kept.device)
    wide = padded_heads(tensors, kept) | {FROZEN[1]: student.teacher.rows_for(every)}
    return {name: tensor for name, tensor in tensors.items() if name != "d2t"} | wide


def engines_that_serve(description: Description) -> str:
    assert description.backbone is not None
    if description.backbone.family == "gemma4":
        return "vLLM with dspark-plugin"
    own, full = description.dialect == "deepspec", description.draft_vocab_size == description.vocab_size
    stock = {"vLLM": own and description.head == "vanilla", "SGLang": own and full and description.head != "none"}
    return "; ".join(
        f"{name} {'with or without' if serves else 'with'} dspark-plugin" for name, serves in stock.items()
    )


def _code(text: object) -> str:
    """As Markdown shows it unchanged, in a table."""
    line = " ".join(str(text).split()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}"


def save_card(folder: Path, description: Description, facts: dict[str, Any], options: dict[str, Any]) -> None:
    assert description.backbone is not None
    shape = (
        f"{description.backbone.num_hidden_layers} layers, blocks of {description.block_size}, taps "
        f"{list(description.target_layer_ids)}, head {description.head} of rank {description.markov_rank}, "
        f"{description.draft_vocab_size} of {description.vocab_size} tokens"
    )
    rows = {
        "Target": _code(facts["target"]),
        "Its revision": _code(facts["target_revision"]),
        "Shape": shape,
        "Served by": facts["served_by"],
        "Training": f"{facts['steps']} steps on {facts['answers']} answers, of {facts['answer_tokens']} tokens",
        "Time": f"{facts['minutes']:.1f} minutes on {facts['hardware']}",
        "Options": _code(json.dumps(options)),
    }
    if held_out := facts["held_out"]:
        prompts = "held-out prompts" if held_out["prompts"] else "new answers to its own prompts"
        rows["Accepted length"] = (
            f"{held_out['accepted_length']:.2f}, measured at temperature {options['temperature']:g} over "
            f"{held_out['rounds']} rounds of {prompts}"
        )
        rows["Calibration"] = (
            f"`calibration.json` takes ECE from {held_out['ece_before']:.1%} to {held_out['ece_after']:.1%}. "
            "Give it as the option `calibration`, or to stock SGLang's `--speculative-dspark-confidence-sts-path`"
        )
    lines = [
        *("---", "tags: [speculative-decoding, dspark]", "---", "", "# A DSpark drafter", ""),
        *(
            f"Made by `dspark train` of dspark-plugin {__version__}. It suits only the target below.",
            "",
            "| | |",
            "|---|---|",
        ),
        *(f"| {name} | {value} |" for name, value in rows.items()),
        *("", _MAY_MEMORISE),
    ]
    write_bytes(folder / "README.md", "\n".join([*lines, ""]).encode(errors="replace"))
