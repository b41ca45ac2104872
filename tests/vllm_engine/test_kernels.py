"""Each torch version against the Triton kernel that it stands in for, on every call of real traffic."""

import copy
from collections import Counter

import pytest
import torch
from vllm import SamplingParams

from dspark_plugin.cpu import prepare_interpreter
from tests.support import PAIRS, expected, with_config
from tests.vllm_engine.engines import EAGER, engine, speculation
from tests.vllm_engine.test_features import LONG_PROMPTS
from vllm_ext.cpu._estimator import prepare_estimator
from vllm_ext.cpu._kernels import TORCH_KERNELS, Switch, _noise, switches

SCRATCH = {"survival"}  # parameters that only the kernel needs
HOST_STATE = "_staged", "_num_dirty", "new_slots", "num_steps"


def state(value, depth=3):
    """Every tensor that a call can write, and every object on the way to one."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from state(item, depth)
    elif depth and type(value).__module__.startswith("vllm.") and "Pool" not in type(value).__name__:
        yield value
        for name in getattr(value, "__dict__", None) or getattr(value, "__slots__", ()):
            if name not in ("scratch", "vllm_config", "speculative_config"):
                yield from state(getattr(value, name), depth - 1)


def snapshot(parts):
    def fields(part):
        return {k: copy.copy(v) for k, v in getattr(part, "__dict__", {}).items() if k.startswith(HOST_STATE)}

    return [part.clone() if isinstance(part, torch.Tensor) else fields(part) for part in parts]


def restore(parts, saved):
    for part, before in zip(parts, saved, strict=True):
        if isinstance(part, torch.Tensor):
            part.copy_(before)
        elif before:
            vars(part).update(before)


def defined(name, result):
    """A result, less what the kernel leaves unwritten."""
    if name == "rejection_sample":
        sampled, counts = result
        return [sampled * (torch.arange(sampled.shape[1]) < counts[:, None]), counts]
    return [part.clone() for part in state(result)]


def compare(switch, args, kwargs):
    """Run the kernel, undo it, run the torch version. None if the torch version leaves this case to the kernel."""
    name, arguments = switch.in_torch.__name__, dict(zip(switch.parameters, args, strict=False)) | kwargs
    parts = list(state([value for key, value in arguments.items() if key not in SCRATCH]))
    before = snapshot(parts)
    wanted = defined(name, switch.original(*args, **kwargs)), snapshot(parts)
    restore(parts, before)
    result = switch.in_torch(**arguments)
    if result is not NotImplemented:
        for got, want in zip((defined(name, result), snapshot(parts)), wanted, strict=True):
            tensors = [[part for part in side if isinstance(part, torch.Tensor)] for side in (got, want)]
            torch.testing.assert_close(*tensors, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{name}: {text}")
    return result


@pytest.fixture
def compared(monkeypatch):
    calls = Counter()

    def call(switch, *args, **kwargs):
        if (result := compare(switch, args, kwargs)) is NotImplemented:
            return switch.original(*args, **kwargs)
        calls[switch.in_torch] += 1
        return result

    monkeypatch.setattr(Switch, "call", call)
    return calls


def traffic(vllm, laps=1):
    prompts = [*LONG_PROMPTS[:3], *(row["prompt_ids"] for row in expected()[:3])]
    params = [
        SamplingParams(temperature=temperature, max_tokens=10, seed=seed, frequency_penalty=0.5 * (seed == 7))
        for temperature, seed in [(0, 1), (1, -(2**40)), (1.5, 7), (0.7, 2**62), (1, None), (2, None)]
    ]
    for _ in range(laps):  # the second time from the prefix cache
        vllm.generate(prompts, params)


def test_every_torch_kernel_equals_the_engines(compared, tmp_path):
    limits = {"max_num_batched_tokens": 48, "max_num_seqs": 4, "max_model_len": 64}
    windowed = with_config(
        PAIRS / "qwen3/target",
        tmp_path / "t",
        use_sliding_window=True,
        sliding_window=6,
        layer_types=["sliding_attention", "full_attention"] * 2,
    )
    masks_predict = with_config(PAIRS / "qwen3/drafter-markov", tmp_path / "d", sample_from_anchor=False)
    half = {"budget_fraction": 0.5}
    for spec, more in [
        (
            speculation("weak", options=half, draft_sample_method="probabilistic", rejection_sample_method="standard"),
            {},
        ),
        (speculation("weak", options=half), {}),  # by default, sampled drafts are verified as a block
        (
            speculation(options=half, model=masks_predict, draft_sample_method="greedy"),
            {"model": windowed, "model_impl": "transformers"},
        ),
        ({"method": "ngram_gpu", "prompt_lookup_min": 2, "prompt_lookup_max": 4, "num_speculative_tokens": 5}, {}),
    ]:
        with engine(spec, **limits, **more, **EAGER) as vllm:
            traffic(vllm, laps=2 if more else 1)
    suffix = {"method": "suffix", "num_speculative_tokens": 5, "suffix_decoding_corpus_tokens": 512}
    with engine(suffix | {"enable_adaptive_verification": True}, **limits) as vllm:
        traffic(vllm, laps=3)  # so that earlier answers vote
        assert vllm.runner.speculator.accept_stats[9:].any()
    assert all(switch.fits for switch in switches().values())
    assert [name for name, in_torch in TORCH_KERNELS.items() if compared[in_torch] < 3] == []


def test_the_comparison_catches_a_wrong_kernel(compared, monkeypatch):
    monkeypatch.setattr(_noise, "uniform", lambda seed, position: 0.999)
    spec = speculation("weak", options={"policy": "fixed"}, draft_sample_method="probabilistic")
    with engine(spec, **EAGER) as vllm, pytest.raises(AssertionError, match="rejection_sample"):
        traffic(vllm)


def test_a_draw_that_skips_hopeless_tokens_is_the_draw_over_all(monkeypatch):
    logits = torch.zeros(30_000).index_fill_(0, torch.tensor(5), _noise._FAR_BEHIND + 0.1).numpy()

    def draws():
        return [_noise.draw(logits, seed, 3, drafting=False) for seed in range(200)]

    skipping = draws()
    assert 50 < skipping.count(5) < 150, "the long tail often wins"
    monkeypatch.setattr(_noise, "_FAR_BEHIND", 99)
    assert draws() == skipping


@pytest.mark.parametrize("slots", [torch.tensor(2), torch.arange(3).repeat(2)], ids=["one slot", "a block"])
def test_the_estimators_prediction_in_torch_is_its_kernels(slots, monkeypatch):
    from vllm.v1.worker.gpu.spec_decode.acceptance_estimator import OnlineAcceptanceEstimator

    prepare_interpreter(), prepare_estimator()
    logits = 5 * torch.randn(6, 5000, generator=torch.Generator().manual_seed(0))
    logits[1, 7], logits[2, :2] = torch.nan, 90
    rows = torch.tensor([3, 3, 3, -1, -1, -1] if slots.dim() else [3, 1, 0, 5, -1, 2])
    found = []
    for back_end in ("interpret", "1"):
        monkeypatch.setenv("DSPARK_CPU", back_end)
        estimator, confidences = OnlineAcceptanceEstimator(6, 3, torch.device("cpu")), torch.zeros(6, 3)
        estimator.predict(logits, rows, slots, confidences, torch.tensor([0, 1, 0.5, 2, 1, 0]))
        found.append((confidences, estimator.features, estimator.valid, estimator.predictions))
    assert found[0][0].any()
    torch.testing.assert_close(*found)
