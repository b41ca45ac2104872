"""A real model with the bundled drafter."""

import pytest
from transformers import AutoTokenizer
from vllm import SamplingParams

from dspark_plugin.drafter._bundled import DRAFTER, TARGET
from dspark_plugin.tools._demo import PROMPTS
from tests.support import linear_profile
from tests.vllm_engine.engines import counted, engine

SPECULATION = {"method": "dspark", "model": str(DRAFTER), "num_speculative_tokens": 5}
GREEDY = SamplingParams(temperature=0, max_tokens=40)
MORE = [
    ("code", "Write a python function to reverse the words of a sentence."),
    ("code", "Write a python function to count the vowels in a string."),
    ("chat", "Write a short toast for a friend who is moving abroad."),
    ("chat", "Why do some people prefer rainy days?"),
]


@pytest.fixture(scope="module")
def prompts():
    tokenizer, by_domain = AutoTokenizer.from_pretrained(TARGET), {}
    for domain, text in [*PROMPTS, *MORE]:
        chat = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        by_domain.setdefault(domain, []).append(chat["input_ids"])
    return by_domain


def test_output_is_plain_decodings_and_the_budget_follows_text_and_load(prompts, tmp_path):
    def share(count):
        return count["verified_tokens"] / count["proposed_tokens"]

    with engine(None, model=TARGET) as vllm:
        plain = {domain: vllm.generate(group, GREEDY) for domain, group in prompts.items()}

    profile = linear_profile(tmp_path / "p.json", fixed=0.03, per_token=0.004)
    with engine(SPECULATION | {"speculator_options": {"profile": str(profile)}}, model=TARGET) as vllm:
        alone = {}
        for domain, group in prompts.items():
            with counted() as alone[domain]:
                assert [vllm.generate([prompt], GREEDY)[0] for prompt in group] == plain[domain]
        with counted() as together:
            assert vllm.generate(prompts["code"] + prompts["chat"], GREEDY) == plain["code"] + plain["chat"]

    print({name: round(share(count), 2) for name, count in (alone | {"8 at once": together}).items()})
    assert share(alone["chat"]) < 0.8 * share(alone["code"])
    assert share(together) < 0.8 * share(alone["code"] + alone["chat"])
