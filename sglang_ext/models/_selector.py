"""DFlash2 on SGLang's DSpark classes, which build its convolutions already. Its selector becomes a sequential head.

That head adds a score for each pair of neighbouring tokens, and chooses among a slot's likeliest few.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from sglang.srt.models.dspark import VanillaMarkov
from torch import Tensor

from dspark_plugin.runtime import Hook, hook, overrides
from dspark_plugin.support import InputError

RELIES_ON = (
    *overrides("sglang.srt.models.dspark:VanillaMarkov", step_bias="prev_tokens hidden_states state"),
    Hook("sglang.srt.models.dflash:DFlashDraftModel.set_block_size", "block_size"),
)

_TENSORS = {
    "candidate_selector.predecessor_codebook": "markov_head.markov_w1.weight",
    "candidate_selector.successor_codebook": "markov_head.markov_w2.weight",
    "candidate_selector.hidden_projection.weight": "markov_head.hidden_projection.weight",
}


def is_dflash2(config: dict[str, Any]) -> bool:
    return config.get("architectures") == ["DFlash2DraftModel"]


def as_dspark(config: Any, source: object) -> None:
    own = config.dflash_config
    if own.get("mtp_t1_residual"):
        raise InputError(f"{source} sets 'mtp_t1_residual', which only stock DFLASH runs. Remove the plugin's flags")
    from_anchor = bool(own.get("sample_from_anchor", getattr(config, "sample_from_anchor", False)))
    drafts = (own.get("block_size") or config.block_size) - (not from_anchor)
    keys = {"block_size": drafts, "sample_from_anchor": from_anchor, "enable_confidence_head": False}
    keys |= {"markov_rank": own["selector_rank"], "markov_head_type": "gated"}  # so that no kernel takes it for vanilla
    own |= {key: value for key, value in keys.items() if key in own}
    config.update(keys | {"architectures": ["Qwen3DSparkModel"], "dspark_plugin_has_selector": True})


class Selector(VanillaMarkov):
    def __init__(self, config: Any) -> None:
        own = config.dflash_config
        super().__init__(vocab_size=config.vocab_size, markov_rank=own["selector_rank"])
        self.hidden_projection = torch.nn.Linear(config.hidden_size, self.markov_rank, bias=False)
        self._top_k, self._scale = own["selector_top_k"], own.get("output_multiplier", 1.0)
        self._soft_cap = own.get("final_logit_softcapping")

    def step_bias(self, prev_tokens: Tensor, *, hidden_states: Tensor, state: Any) -> tuple[Tensor, Any]:
        return self.project_bias(self.get_prev_embeddings(prev_tokens) * self.hidden_projection(hidden_states)), state

    def candidates(self, base_logits: Tensor) -> Tensor:
        """All other tokens get no chance."""
        logits, tokens = base_logits.topk(self._top_k)
        logits = logits * self._scale
        logits = torch.tanh(logits / self._soft_cap) * self._soft_cap if self._soft_cap else logits
        return torch.full_like(base_logits, -torch.inf).scatter_(-1, tokens, logits)


@hook("sglang.srt.models.dspark:build_markov_head", "config")
def build_head(original: Callable[[Any], Any], config: Any) -> Any:
    return Selector(config) if getattr(config, "dspark_plugin_has_selector", False) else original(config)


def with_the_heads_names(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    return ((_TENSORS.get(name.removeprefix("model."), name), tensor) for name, tensor in weights)
