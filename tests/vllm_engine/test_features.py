"""vLLM's features on the CPU back end, with trimmed blocks, against plain decoding or Transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.support import PAIRS, expected, with_config
from tests.vllm_engine.engines import UNIFORM, counted, engine, leave_out_the_check, speculation

ROWS = expected()
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]
# Prompts that span several cache blocks, and what follows them.
LONG = [
    (row["prompt_ids"] + row["output_ids"][:30], row["output_ids"][30:]) for row in ROWS if len(row["output_ids"]) > 40
]
LONG_PROMPTS, LONG_OUTPUTS = map(list, zip(*LONG, strict=True))
MODES = pytest.mark.parametrize("mode", [{}, UNIFORM], ids=["ragged", "uniform"])


@MODES
def test_chunked_prefill_and_prefix_caching(mode, steep):
    with engine(speculation(options=steep), max_num_batched_tokens=40, max_num_seqs=3, **mode) as vllm:
        with counted() as cold:
            assert vllm.generate(LONG_PROMPTS) == LONG_OUTPUTS
        with counted() as warm:
            assert vllm.generate(LONG_PROMPTS) == LONG_OUTPUTS
    assert cold["vllm:prefix_cache_hits"] == 0 < warm["vllm:prefix_cache_hits"]
    assert warm["accepted_tokens"] == pytest.approx(cold["accepted_tokens"], rel=0.2)


@MODES
def test_preemption(mode, steep):
    with (
        engine(speculation(options=steep), max_model_len=128, num_gpu_blocks_override=14, **mode) as vllm,
        counted() as count,
    ):
        assert vllm.generate(PROMPTS) == OUTPUTS
    assert count["vllm:num_preemptions"] > 0
    assert count["position_accepted"] > 0.75 * count["position_reached"]


REQUESTS = [
    SamplingParams(temperature=0, max_tokens=24, repetition_penalty=1.5, frequency_penalty=2, presence_penalty=1),
    SamplingParams(temperature=0, max_tokens=24, logprobs=2),
    SamplingParams(temperature=0, max_tokens=24, structured_outputs=StructuredOutputsParams(regex=r"([0-9]{2}, ){9}")),
    SamplingParams(temperature=0.8, max_tokens=24, top_k=1),
    SamplingParams(temperature=0.8, max_tokens=24, top_p=0.01),
    SamplingParams(temperature=0, max_tokens=24, stop=["19"]),
]


def answers(vllm):
    outputs = vllm.outputs([PROMPTS[0]] * len(REQUESTS), REQUESTS)
    logprobs = [step[token].logprob for token, step in zip(outputs[1].token_ids, outputs[1].logprobs, strict=True)]
    return [output.text for output in outputs], logprobs


@pytest.fixture(scope="module")
def plain_answers():
    with engine(None) as vllm:
        return answers(vllm)


@MODES
@pytest.mark.parametrize("policy", ["auto", "cap-accept"])
def test_penalties_logprobs_grammars_and_stop_strings(policy, mode, steep, plain_answers):
    with engine(speculation(options=steep | {"policy": policy}), **mode) as vllm:
        texts, logprobs = answers(vllm)
    assert texts == plain_answers[0]
    assert logprobs == pytest.approx(plain_answers[1], abs=1e-3)


@pytest.mark.parametrize("kernels", ["1", "interpret"])
def test_sliding_windows_match_transformers(kernels, tmp_path, steep, monkeypatch):
    if kernels == "interpret":  # there it takes a minute, and `test_greedy.py` has it
        leave_out_the_check(monkeypatch)
    window = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 0}
    target = with_config(
        PAIRS / "qwen3/target", tmp_path / "t", layer_types=["sliding_attention", "full_attention"] * 2, **window
    )
    reference = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    wanted = [
        reference.generate(torch.tensor([ids]), max_new_tokens=30, do_sample=False)[0, len(ids) :].tolist()
        for ids in LONG_PROMPTS
    ]
    assert wanted != [output[:30] for output in LONG_OUTPUTS], "the window should matter"
    # vLLM's own Qwen3 class has no windows.
    with engine(
        speculation(options=steep), model=target, model_impl="transformers", env={"DSPARK_CPU": kernels}
    ) as vllm:
        assert vllm.generate(LONG_PROMPTS, SamplingParams(temperature=0, max_tokens=30)) == wanted


def test_gemma_4_mixes_windows_and_head_sizes():
    rows = expected(family="gemma4")
    with engine(None, family="gemma4") as vllm:
        assert vllm.generate([row["prompt_ids"] for row in rows]) == [row["output_ids"] for row in rows]


@MODES
def test_in_bfloat16_every_token_is_the_best_or_nearly_ties_with_it(mode, steep):
    """By the engine's own prefill of each answer, in which no draft has a part. Rounding follows a step's shape."""
    with engine(speculation(options=steep), dtype="bfloat16", **mode) as vllm, counted() as count:
        outputs = vllm.generate(PROMPTS)
        wrong = [PROMPTS[0] + outputs[0][:20] + [outputs[0][20] + 1]]
        texts = [{"prompt_token_ids": ids} for ids in [*map(list.__add__, PROMPTS, outputs), *wrong]]
        scored = vllm.llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=1), use_tqdm=False)
    *gaps, control = (
        max(
            max(entry.logprob for entry in row.values()) - row[token].logprob
            for token, row in list(zip(result.prompt_token_ids, result.prompt_logprobs, strict=True))[len(prompt) :]
        )
        for prompt, result in zip([*PROMPTS, PROMPTS[0]], scored, strict=True)
    )
    assert max(gaps) <= 0.25 < control  # two steps of a logit of about 16
    assert count["accepted_tokens"] > count["rounds"]


def test_a_drafter_with_no_confidence_head_uses_vllms_estimator(tmp_path, steep, plugin_log):
    drafter = with_config(PAIRS / "qwen3/drafter-markov", tmp_path / "d", enable_confidence_head=False)
    with engine(speculation(options=steep, model=drafter)) as vllm, counted() as count:
        few = SamplingParams(temperature=0, max_tokens=12)  # the estimator's kernels are interpreted
        assert vllm.generate(PROMPTS[:4], few) == [output[:12] for output in OUTPUTS[:4]]
    assert "not used by this config: confidence_head" in plugin_log[0]
    assert "acceptance estimator" in plugin_log[1]
    assert 0 < count["accepted_tokens"] <= count["verified_tokens"] < count["proposed_tokens"]
