"""The drafter that a run starts from."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from dspark_plugin.commands.train._batches import Example
from dspark_plugin.commands.train._loss import Student
from dspark_plugin.commands.train._recipe import Recipe
from dspark_plugin.commands.train._store import Corpus, Text
from dspark_plugin.commands.train._teacher import Teacher
from dspark_plugin.decoding import Target
from dspark_plugin.drafter import Checkpoint, Description
from dspark_plugin.drafter.model import Drafter, empty_drafter, load_drafter

FROZEN = ("embed_tokens.weight", "lm_head.weight")
_TEXTS_SAMPLED, _TOKENS_SAMPLED = 16, 4096


def student(recipe: Recipe, description: Description, target: Target, teacher: Teacher, corpus: Corpus) -> Student:
    torch.manual_seed(recipe.seed)
    sample = [corpus[at * len(corpus) // _TEXTS_SAMPLED] for at in range(_TEXTS_SAMPLED)]
    tokens = np.cumsum([len(prompt) + len(answer) for prompt, answer in sample])
    sizes = _sizes(teacher, sample[: 1 + tokens.searchsorted(_TOKENS_SAMPLED)])
    scale = 1 / torch.cat(sizes[:-1])
    if recipe.init:
        drafter = load_drafter(Checkpoint(recipe.init), target.model)
    else:
        drafter = _fresh(description, target, corpus, last_state_size=sizes[-1])
    for name, parameter in drafter.named_parameters():
        if name not in FROZEN:
            parameter.data = parameter.data.float()
        parameter.requires_grad_(name not in FROZEN)
    if recipe.init:
        drafter.fc.weight.data = drafter.fc.weight.data / scale
    return Student(drafter, teacher, scale)


def _sizes(teacher: Teacher, texts: Iterable[Text]) -> list[Tensor]:
    """The root mean square of each feature, over answers: a text's first token has huge ones."""
    examples = (Example.of(prompt, answer, (), teacher.window) for prompt, answer in texts)
    rows = [teacher.read([each]).states[0, each.answer_at :] for each in examples]
    sizes = torch.cat(rows).float().square().mean(dim=0).sqrt().split(teacher.width)
    return [size.clamp(min=float(size.median()) / 4 + 1e-6) for size in sizes]


@torch.no_grad()
def _fresh(description: Description, target: Target, corpus: Corpus, *, last_state_size: Tensor) -> Drafter:
    drafter, device = empty_drafter(description, "the new drafter"), target.model.device
    embedding, lm_head = (
        layer.weight.detach() for layer in (target.model.get_input_embeddings(), target.model.get_output_embeddings())
    )
    tensors = dict(zip(FROZEN, (embedding, lm_head), strict=True))
    for name, empty in drafter.state_dict().items():
        if name == "d2t":
            kept = _commonest(corpus, description).to(device)
            tensors |= {name: kept - torch.arange(len(kept), device=device), FROZEN[1]: lm_head[kept]}
        elif "norm" in name:
            tensors[name] = torch.ones(empty.shape)
        elif name.endswith("bias") or "markov_w2" in name or "confidence_head" in name:
            tensors[name] = torch.zeros(empty.shape)
        elif name not in FROZEN:
            tensors[name] = torch.randn(empty.shape) / empty.shape[-1] ** 0.5
    # What the layers add must not drown the anchor's embedding, and what they give must suit the target's LM head.
    embedding_size = float(embedding[:: len(embedding) // 512 + 1].float().square().mean().sqrt())
    for name in (name for name in tensors if name.endswith(("o_proj.weight", "down_proj.weight"))):
        tensors[name] *= embedding_size
    tensors["norm.weight"] = torch.full_like(last_state_size, float(last_state_size.median()) / 2)  # not its outliers
    if description.markov_rank:
        tensors["markov_head.markov_w1.weight"] = _components(embedding, description.markov_rank)
    drafter.load_state_dict({name: tensor.to(device) for name, tensor in tensors.items()}, assign=True)
    return drafter.to(device)


def _components(embedding: Tensor, rank: int) -> Tensor:
    """Tokens that the target finds alike start alike, so that a rare one learns from its neighbours."""
    directions = torch.pca_lowrank(embedding.float(), q=min(rank, *embedding.shape))[0] * len(embedding) ** 0.5
    return torch.cat([directions.cpu(), torch.randn(len(embedding), rank - directions.shape[1])], dim=1)


def _commonest(corpus: Corpus, description: Description) -> Tensor:
    """Among equals the lower id wins, as tokenizers number the commoner first."""
    counts = np.zeros(description.vocab_size)
    for _, answer in corpus:
        np.add.at(counts, answer, 1)
    return torch.from_numpy(np.sort(np.argsort(-counts, kind="stable")[: description.draft_vocab_size]))
