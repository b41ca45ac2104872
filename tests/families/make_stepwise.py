"""Writes two tiny drafters that draft a token at a time: EAGLE-3 for the reference target, and MTP for Qwen3.5's.

    python -m tests.families.make_stepwise

Each learns its first token by teacher forcing, and a second from its own states. Later tokens are often wrong.
"""

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from tests.families.data import EAGLE3, FAMILIES, rows_of
from tests.support import PAIRS, expected, write_json

_TAPS = [1, 2, 3]


class Eagle3(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config.hidden_size
        self.fc, self.norm = nn.Linear(len(_TAPS) * width, width, bias=False), llama.LlamaRMSNorm(width)
        self.midlayer, self.rotary = llama.LlamaDecoderLayer(config, 0), llama.LlamaRotaryEmbedding(config)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(width)
        for name in ("q_proj", "k_proj", "v_proj"):
            rows = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * width, rows, bias=False))

    def start(self, hidden_states):
        return self.fc(torch.cat([hidden_states[layer] for layer in _TAPS], dim=-1))

    def forward(self, embeddings, states):
        """What the LM head reads, and what the next pass takes."""
        layer, rotation = self.midlayer, self.rotary(states, torch.arange(states.shape[1])[None])
        joined = torch.cat([layer.input_layernorm(embeddings), layer.hidden_norm(states)], dim=-1)
        states = states + layer.self_attn(joined, position_embeddings=rotation, attention_mask=None)[0]
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        return self.norm(states), states


class Mtp(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (qwen.Qwen3_5RMSNorm(width) for _ in range(3))
        self.fc, self.rotary = nn.Linear(2 * width, width, bias=False), qwen.Qwen3_5TextRotaryEmbedding(config)
        self.layers = nn.ModuleList([qwen.Qwen3_5DecoderLayer(config, config.layer_types.index("full_attention"))])

    def start(self, hidden_states):
        return hidden_states[-1]

    def forward(self, embeddings, states):
        states = self.fc(torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)], dim=-1))
        rotation = self.rotary(states, torch.arange(states.shape[1]).expand(3, 1, -1))
        states = self.norm(self.layers[0](states, position_embeddings=rotation))
        return states, states


def trained(drafter, target, rows, steps):
    texts = [torch.tensor(row["prompt_ids"] + row["output_ids"]) for row in rows]
    ids, labels = (pad_sequence(texts, batch_first=True, padding_value=padding) for padding in (0, -100))
    hidden_states = target.requires_grad_(False)(ids, output_hidden_states=True, use_cache=False).hidden_states
    optimiser = torch.optim.Adam(drafter.parameters(), lr=3e-3)
    for _ in range(steps):
        states, loss = drafter.start(hidden_states), 0
        for ahead in (1, 2):
            read, states = drafter(
                target.get_input_embeddings()(ids[:, ahead:-1]), states[:, : ids.shape[1] - ahead - 1]
            )
            loss += nn.functional.cross_entropy(target.lm_head(read).transpose(1, 2), labels[:, ahead + 1 :])
        loss.backward(), optimiser.step(), optimiser.zero_grad()
    print(f"{type(drafter).__name__}: loss {loss:.2f}")
    return {name: tensor.bfloat16() for name, tensor in drafter.state_dict().items()}


if __name__ == "__main__":
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(PAIRS / "qwen3/target", dtype=torch.float32)
    sizes = {"vocab_size": 640, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 64}
    config = LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, attn_implementation="sdpa")
    tensors = trained(Eagle3(config), target, expected(), 40)
    EAGLE3.mkdir(exist_ok=True)
    save_file(tensors | {"lm_head.weight": target.lm_head.weight.bfloat16()}, EAGLE3 / "model.safetensors")
    own = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 640, "dtype": "bfloat16"}
    # vLLM names the layers whose inputs are tapped, and SGLang those whose outputs are.
    key = "eagle_aux_hidden_state_layer_ids"
    taps = {key: _TAPS, "eagle_config": {key: [tap - 1 for tap in _TAPS]}}
    write_json(EAGLE3 / "config.json", config.to_diff_dict() | own | taps)

    target = AutoModelForCausalLM.from_pretrained(folder := FAMILIES / "qwen3_5_text/target", dtype=torch.float32)
    tensors = trained(Mtp(target.config), target, rows_of("qwen3_5_text"), 12)
    save_file({f"mtp.{name}": tensor for name, tensor in tensors.items()}, folder / "mtp.safetensors")
