"""A draft source that is added as docs/architecture.md says, through `LOOKUPS` and nothing else."""

import numpy as np
import pytest
import torch

from dspark_plugin.decoding import Decoder, Sampling
from dspark_plugin.runtime.device import LOOKUPS, Lookup
from dspark_plugin.runtime.device.kernels import find_copy
from tests import laws
from tests.support import PAIRS, chi_square, expected, linear_profile

PROMPTS, OUTPUTS = ([row[name] for row in expected()[:6]] for name in ("prompt_ids", "output_ids"))


def phrase_book(phrases):
    class PhraseBook(Lookup):
        """Proposes what follows a text's last tokens in a fixed text of its own."""

        def propose(self, texts, matched, tokens):
            for request, (row, length) in enumerate(zip(texts.rows, texts.lengths(), strict=True)):
                ending = texts.history[row, :length][-16:].tolist()
                following, matched[request] = find_copy([*phrases, -1, *ending], tokens.shape[1])
                tokens[request] = torch.tensor(following)

    return PhraseBook


@pytest.fixture
def generate(tmp_path, caplog):
    decoder = Decoder(PAIRS / "qwen3/target", PAIRS / "qwen3/drafter-weak", device="cpu")
    profile = linear_profile(tmp_path / "p.json", fixed=1, per_token=0.01)
    yield lambda *given, **more: list(decoder.generate(*given, profile=profile, **more))
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.mark.parametrize("knows_the_answers", [True, False], ids=["as it is", "negative control"])
def test_a_new_source_gains_tokens_and_leaves_greedy_output_as_it_is(knows_the_answers, generate, monkeypatch):
    def rounds():
        runs = generate(PROMPTS, max_new_tokens=96)
        assert [run.output_ids for run in runs] == OUTPUTS
        return sum(len(run.accepted_drafts_per_round) for run in runs)

    phrases = [token for prompt, output in zip(PROMPTS, OUTPUTS, strict=True) for token in prompt + output]
    before = rounds()
    monkeypatch.setitem(LOOKUPS, "phrases", phrase_book(phrases if knows_the_answers else phrases[::-1]))
    assert (rounds() < 0.6 * before) == knows_the_answers


def test_a_new_source_keeps_the_law_of_sampled_drafts(generate, monkeypatch):
    prompt, law = laws.skewed_prompt(1), laws.exact_law(1)
    monkeypatch.delitem(LOOKUPS, "copy")
    monkeypatch.setitem(LOOKUPS, "phrases", phrase_book([*prompt, *max(law, key=law.get)]))
    sampling = Sampling(temperature=1, sample_drafts=True)
    runs = generate([prompt] * 1000, sampling, seed=0, batch_size=100, max_new_tokens=laws.NEW_TOKENS)
    assert chi_square([tuple(run.output_ids) for run in runs], law) > laws.SIGNIFICANCE
    assert np.mean([copied for run in runs for copied in run.copied_per_round]) > 0.1
