"""SGLang's features on the CPU back end, with trimmed blocks, against plain decoding or Transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from dspark_plugin.decoding import Decoder
from tests.sglang_engine import spies
from tests.sglang_engine.servers import EAGER, server, speculation
from tests.support import PAIRS, expected, with_config, write_json

ROWS = expected()
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]
LONG = [(r["prompt_ids"] + r["output_ids"][:30], r["output_ids"][30:]) for r in ROWS if len(r["output_ids"]) > 40]
LONG_PROMPTS, LONG_OUTPUTS = map(list, zip(*LONG, strict=True))


@pytest.fixture
def trimmed(steep):
    return speculation(**steep)


@pytest.mark.parametrize("page_size", [1, 4])
def test_chunked_prefill_and_the_radix_cache(page_size, trimmed):
    with server(*trimmed, "--chunked-prefill-size=16", f"--page-size={page_size}") as sglang:
        with sglang.counted() as cold:
            assert sglang.generate(LONG_PROMPTS) == LONG_OUTPUTS
        with sglang.counted() as warm:
            outputs = sglang.outputs(LONG_PROMPTS)
    assert [output["output_ids"] for output in outputs] == LONG_OUTPUTS
    assert all(output["meta_info"]["cached_tokens"] > 30 for output in outputs)
    assert warm["accepted_tokens"] == pytest.approx(cold["accepted_tokens"], rel=0.2)


def retract_every_fourth_step():
    from sglang.srt.managers import scheduler

    scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = True, 4


def test_retraction(trimmed):
    with server(*trimmed, spies=[retract_every_fourth_step]) as sglang:
        outputs = sglang.outputs(PROMPTS)
    assert [output["output_ids"] for output in outputs] == OUTPUTS
    assert sum(output["meta_info"]["num_retractions"] for output in outputs) > 0


def test_a_tiny_kv_cache_preempts_and_acceptance_holds(trimmed):
    rows = [row for row in ROWS if row["kind"] == "record"] * 3
    with server(*trimmed, "--max-total-tokens=300", "--schedule-conservativeness=0.01") as sglang:
        with sglang.counted() as count:
            outputs = sglang.outputs([row["prompt_ids"] for row in rows], {"temperature": 0, "max_new_tokens": 67})
        assert "DSpark alarm (acceptance)" not in sglang.log()
    assert [output["output_ids"] for output in outputs] == [row["output_ids"] for row in rows]
    assert sum(output["meta_info"]["num_retractions"] for output in outputs) > 0
    assert count["position_accepted"] > 0.75 * count["position_reached"]


SCHEMA = {
    "type": "object",
    "properties": {"age": {"enum": [3, 41]}},
    "required": ["age"],
    "additionalProperties": False,
}
REQUESTS = [
    {"regex": r"([0-9]{2}, ){9}"},
    {"json_schema": json.dumps(SCHEMA)},
    {"temperature": 0.8, "top_p": 0.01},
    {"temperature": 0.8, "top_k": 1},
    {"stop": ["19"]},
]


def answers(sglang):
    params = [{"temperature": 0, "max_new_tokens": 24} | request for request in REQUESTS]
    outputs = sglang.outputs([PROMPTS[0]] * len(params), params)
    [scored] = sglang.outputs(PROMPTS[:1], params[-1], return_logprob=True)
    return [output["text"] for output in outputs], [row[0] for row in scored["meta_info"]["output_token_logprobs"]]


def test_grammars_and_sampling_options_answer_as_plain_decoding(trimmed):
    with server() as sglang:
        texts, logprobs = answers(sglang)
        assert "dspark-plugin" not in sglang.log()
        assert "dspark_rounds" not in sglang.get("/metrics")
    with server(*trimmed, spies=[spies.on_controller]) as sglang:
        found_texts, found_logprobs = answers(sglang)
        kinds = {kind for outcome in sglang.notes("outcome") for kind in outcome["kinds"]}
    assert found_texts == texts
    assert found_logprobs == pytest.approx(logprobs, abs=1e-4)
    assert kinds == {0, 1, 2}


def test_a_target_with_sliding_windows_matches_transformers():
    target, prompts = PAIRS / "gemma4/target", [row["prompt_ids"] for row in expected("markov", "gemma4")[:4]]
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    wanted = [
        model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=96)[0, len(ids) :].tolist()
        for ids in prompts
    ]
    assert max(map(len, wanted)) > model.config.sliding_window
    with server("--chunked-prefill-size=8", target=target) as sglang:
        assert sglang.generate(prompts) == wanted


def test_a_drafter_with_sliding_windows_takes_the_reference_decoders_rounds(tmp_path):
    layers = json.loads((PAIRS / "qwen3/drafter-markov/config.json").read_text())["num_hidden_layers"]
    window = {"layer_types": ["sliding_attention"] * layers, "use_sliding_window": True, "sliding_window": 8}
    drafter = with_config(PAIRS / "qwen3/drafter-markov", tmp_path / "d", **window)
    wanted = Decoder(PAIRS / "qwen3/target", drafter, device="cpu").generate(PROMPTS, policy="fixed", max_new_tokens=96)
    rounds = [len(generation.accepted_drafts_per_round) for generation in wanted]
    assert rounds != [len(row["accepted_drafts_per_round"]) for row in ROWS]
    with server(*speculation(drafter, policy="fixed")) as sglang:
        assert [output["meta_info"]["spec_verify_ct"] for output in sglang.outputs(PROMPTS)] == rounds


def test_a_lora_adapter_under_graphs_gives_what_merged_weights_give(tmp_path):
    generator, name = torch.Generator().manual_seed(0), "model.layers.1.self_attn.o_proj"
    down, up = (0.12 * torch.randn(shape, generator=generator) for shape in ((8, 128), (128, 8)))
    parts = {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
    save_file(parts, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["o_proj"]}
    write_json(tmp_path / "adapter_config.json", config)
    model = AutoModelForCausalLM.from_pretrained(PAIRS / "qwen3/target", dtype=torch.float32)
    model.get_submodule(name).weight.data += 2 * up @ down
    adapted = [
        model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=96)[0, len(ids) :].tolist()
        for ids in PROMPTS[:3]
    ]
    assert adapted != OUTPUTS[:3]
    with server(*speculation(), "--lora-paths", f"noise={tmp_path}") as sglang, sglang.counted() as count:
        outputs = sglang.outputs(PROMPTS[:3] * 2, lora_path=["noise"] * 3 + [None] * 3)
    assert [output["output_ids"] for output in outputs] == adapted + OUTPUTS[:3]
    assert count["replayed_steps"] == count["steps"] > 0


@pytest.mark.skipif(not shutil.which("c++"), reason="SGLang compiles its n-gram corpus")
@pytest.mark.parametrize("breadth", [1, 4])
def test_sglangs_own_n_gram_method_verifies_its_trees_exactly(breadth):
    flags = "--speculative-algorithm=NGRAM", f"--speculative-ngram-max-bfs-breadth={breadth}"
    with server(*flags, env=EAGER) as sglang:
        outputs = sglang.outputs(PROMPTS)
    assert [output["output_ids"] for output in outputs] == OUTPUTS
    assert sum(output["meta_info"]["spec_verify_ct"] for output in outputs) < 0.7 * sum(map(len, OUTPUTS))
