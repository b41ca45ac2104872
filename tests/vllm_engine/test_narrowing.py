"""vLLM's config names a copy's size, but work that verifies no copy keeps the size of a block."""

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.worker.gpu import warmup

from dspark_plugin.scheduler import Controller
from tests.copying import BLOCK, SIZE, copies_alone, repeating
from tests.sparing import whole_blocks
from tests.vllm_engine.engines import EAGER, UNIFORM, engine, speculation
from vllm_ext.worker.starting import retreat


def warmed_up(vllm, monkeypatch):
    """The requests and the rows of logits of each step that verifies drafts. A CPU's worker leaves this warm-up out."""
    worker, steps, sample = vllm.core.model_executor.driver_worker.worker, [], vllm.runner.sample

    def noted(hidden, batch, *rest):
        steps.extend([(batch.num_reqs, len(batch.logits_indices))] if batch.num_draft_tokens else [])
        return sample(hidden, batch, *rest)

    with monkeypatch.context() as patch, torch.inference_mode(), warmup._fixed_draft_counts(vllm.runner):
        patch.setattr(vllm.runner, "sample", noted)
        warmup._warmup_kernels(vllm.runner, worker.execute_model, worker.sample_tokens, greedy=True)
    return steps


@pytest.mark.every_release
def test_the_warm_up_is_as_wide_as_serving_can_be_and_after_a_fallback_as_stocks(steep, monkeypatch):
    with engine(speculation(options=steep), max_num_batched_tokens=384, **UNIFORM, **EAGER) as vllm:
        steps = warmed_up(vllm, monkeypatch)
        assert max(steps) == (8, 384 // 4)
        assert (1, SIZE + 1) in steps
        retreat(vllm.core.model_executor.driver_worker.worker, "a test asks for it")
        assert max(warmed_up(vllm, monkeypatch)) == (8, 8 * (BLOCK + 1))


@pytest.mark.every_release
def test_a_grammar_has_masks_for_a_copy_only_in_a_step_that_holds_one(steep, monkeypatch):
    grammar = StructuredOutputsParams(regex=r"[a-z ]{200}")
    params = SamplingParams(temperature=0, max_tokens=24, structured_outputs=grammar)
    prompts = [row["prompt_ids"] for row in repeating()[:2]]
    with engine(speculation(options=steep), **EAGER) as vllm:
        rows, texts, sample = [], [], vllm.runner.sample

        def noted(hidden, batch, masks):
            rows[-1].update([len(masks.grammar_bitmask) // len(masks.structured_output_request_ids)] if masks else [])
            return sample(hidden, batch, masks)

        vllm.runner.sample = noted
        for plan in (whole_blocks, copies_alone()):
            monkeypatch.setattr(Controller, "plan", plan)
            rows.append(set())
            texts.append([output.text for output in vllm.outputs(prompts, params)])
    assert rows == [{BLOCK + 1}, {BLOCK + 1, SIZE + 1}]
    assert texts[0] == texts[1]
    assert set("".join(texts[0])) <= set("abcdefghijklmnopqrstuvwxyz ")
