"""Options, the switch, and the check of vLLM's hooks."""

import ast
import re
import subprocess
import sys

import pytest

from dspark_plugin.runtime import hooks_in
from dspark_plugin.runtime._hooks import Hook
from dspark_plugin.runtime.starting import _timing
from tests.support import CLEAN_ENV, PAIRS, PRIVATE_ENV, ROOT, expected
from tests.vllm_engine.engines import configure, counted, engine, speculation
from vllm_ext._entry import DOORS, HOOKED_MODULES
from vllm_ext.launch import launch_of

ROWS = expected()
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]


@pytest.mark.every_release
def test_the_plain_command_is_scheduled_with_costs_timed_at_start(plugin_log, monkeypatch):
    samples = []
    monkeypatch.setattr(_timing, "_SLOW_STEP_MS", 10**6)  # so that a busy machine times the same shapes
    time_steps = _timing._time_steps
    monkeypatch.setattr(_timing, "_time_steps", lambda *args: samples.extend(time_steps(*args)) or samples)
    with engine(speculation()) as vllm, counted() as count:
        assert vllm.runner.req_states.req_id_to_index == {}, "the made-up requests should be gone"
        assert vllm.generate(PROMPTS) == OUTPUTS
    line = plugin_log[0]
    assert "ragged verification, because the attention back end and every feature in use allow it" in line
    assert "Policy auto, costs timed in" in line
    assert "confidence head" in line
    assert count["rounds"] > 0
    # The same token count as few requests with drafts, and as many without.
    assert {(1, 4), (2, 4), (4, 4), (1, 8), (4, 32)} <= {(sample.requests, sample.tokens) for sample in samples}
    assert {sample.drafted for sample in samples} == {True, False}


def test_if_steps_cannot_be_timed_the_engine_still_serves(plugin_log, monkeypatch):
    monkeypatch.setattr(_timing, "_time_batch", lambda *args, **kwargs: 1 / 0)
    with engine(speculation()) as vllm, counted() as count:
        assert vllm.generate(PROMPTS) == OUTPUTS
    assert "could not time" in plugin_log[0]
    assert "costs assumed for now" in plugin_log[1]
    assert count["accepted_tokens"] > 0


@pytest.mark.parametrize(
    "limits", [{"max_model_len": 32}, {"max_model_len": 64, "num_gpu_blocks_override": 8}, {"max_num_seqs": 1}]
)
def test_a_tiny_engine_starts(limits):
    with engine(speculation(), **limits) as vllm:
        [output] = vllm.generate(PROMPTS[:1])
    assert len(output) >= 20
    assert output == OUTPUTS[0][: len(output)]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (speculation(options={"budget_fracton": 0.5}), "speculator_options: unknown key.*'budget_fraction'"),
        (speculation(options={"policy": "fixed", "budget_fraction": 2}), "less than or equal to 1"),
        (speculation(options={"policy": "fast"}), "'auto', 'fixed', 'cap-accept' or 'plain'"),
        (speculation(options={"profile": "absent.json"}), "cannot read absent.json"),
        (speculation(options="auto"), "expected an object"),
        (speculation(policy="fixed"), 'put it under "speculator_options"'),
        (
            speculation(options={"policy": "auto"}, enable_adaptive_verification=False),
            "'policy' cannot be honoured.*is false",
        ),
        (
            speculation(options={"max_p99_step_ms": 50}, enable_adaptive_verification=False),
            "'max_p99_step_ms' cannot be honoured.*whole blocks",
        ),
    ],
)
def test_a_bad_option_stops_the_launch(spec, message):
    with pytest.raises(ValueError, match=message):
        configure(spec)


def test_ranks_that_step_together_cannot_promise_plain_steps(monkeypatch):
    monkeypatch.setattr("vllm.config.ModelConfig.is_moe", True)
    assert launch_of(configure(speculation(options={"min_user_tokens_per_s": 5}), data_parallel_size=2))
    for options in ({"max_p99_step_ms": 50}, {"policy": "plain"}):
        with pytest.raises(ValueError, match="cannot be honoured: this launch drafts in every step"):
            configure(speculation(options=options), data_parallel_size=2)
    assert launch_of(
        configure(speculation(options={"min_user_tokens_per_s": 5}), data_parallel_size=2, enable_lora=True)
    )


@pytest.mark.parametrize("mode", [{}, {"enable_lora": True}], ids=["ragged", "uniform"])
def test_under_policy_plain_the_drafter_is_loaded_and_never_run(mode, plugin_log, monkeypatch):
    with engine(speculation(options={"policy": "plain"}), **mode) as vllm, counted() as count:
        speculator = vllm.runner.speculator
        monkeypatch.setattr(speculator, "_generate_draft", None)
        monkeypatch.setattr(speculator.query_cudagraph_manager, "run_fullgraph", None)
        assert vllm.generate(PROMPTS) == OUTPUTS
    assert "Policy plain" in plugin_log[0]
    assert count["plain_rounds"] == count["rounds"] == sum(len(output) - 1 for output in OUTPUTS)
    assert count["proposed_tokens"] == 0
    assert count["replayed_steps"] > 0.9 * count["steps"]  # the others also prefill


def test_every_way_to_ask_for_dspark_is_ours():
    drafter = str(PAIRS / "qwen3/drafter-markov")
    detected = configure({"model": drafter, "speculator-options": {"budget_fraction": 0.5}})
    assert launch_of(detected).settings.options.budget_fraction == 0.5
    assert launch_of(configure(None, spec_method="dspark", spec_model=drafter, spec_tokens=7))


def test_turned_off_by_vllms_own_flag_it_only_counts(plugin_log):
    with engine(speculation(enable_adaptive_verification=False)) as vllm, counted() as count:
        assert vllm.generate(PROMPTS) == OUTPUTS
        assert vllm.runner.adaptive_verification is None
        assert not vllm.runner.speculator.use_confidence_head
    assert "because enable_adaptive_verification is false" in plugin_log[0]
    assert count["verified_tokens"] == count["proposed_tokens"] > 0


@pytest.mark.parametrize(
    ("spec", "env"),
    [
        (None, {}),
        ({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}, {}),
        ({"model": str(PAIRS / "qwen3/target"), "num_speculative_tokens": 2}, {}),
        (speculation(), {"DSPARK_PLUGIN": "off"}),
    ],
    ids=["plain", "ngram", "draft-model", "off"],
)
def test_everything_else_is_untouched(spec, env, plugin_log):
    configure(speculation())  # so that the hooks are in place
    with engine(spec, env=env) as vllm, counted() as count:
        assert vllm.generate(PROMPTS[:2]) == OUTPUTS[:2]
        assert vllm.runner.adaptive_verification is None
        assert not hasattr(vllm.runner, "dspark")
    assert (plugin_log, count["rounds"]) == ([], 0)


def test_stock_refusals_stand_where_the_plugin_is_not_in_charge(monkeypatch):
    with pytest.raises(ValueError, match="speculator_options is not supported"):
        configure({"model": str(PAIRS / "qwen3/target"), "num_speculative_tokens": 2, "speculator_options": {"a": 1}})
    monkeypatch.setenv("DSPARK_PLUGIN", "off")
    with pytest.raises(ValueError, match="requires full CUDA graphs"):
        configure(speculation(enable_adaptive_verification=True), enforce_eager=True)


@pytest.mark.every_release
def test_every_hook_fits_this_vllm():
    assert [mismatch for hook in hooks_in(DOORS, *HOOKED_MODULES) if (mismatch := hook.mismatch())] == []


def test_every_attribute_that_the_adapter_writes_in_vllm_is_declared():
    """A write to an attribute that a release has renamed raises nothing, and so would be lost in silence."""
    declared = {
        name
        for hook in hooks_in(DOORS, *HOOKED_MODULES)
        for name in (*hook.needs.split(), re.split("[.:]", hook.target)[-1])
    }
    paths = [path for path in (ROOT / "vllm_ext").rglob("*.py") if "cpu" not in path.relative_to(ROOT).parts]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    swaps = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "swapped"]
    # A checkpoint's config takes any key, and the adapter's own classes name their fields.
    written = {node.attr for node in stores if ast.unparse(node.value) not in ("self", "hf_config")}
    written |= {node.args[1].value for node in swaps if isinstance(node.args[1], ast.Constant)}
    ours = {node.attr for node in stores if ast.unparse(node.value) == "self"}
    ours |= {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
    assert "draft_logits" in written
    assert {name for name in written - declared - ours if not name.startswith("dspark")} == set()


def test_the_check_of_the_hooks_imports_every_module_of_the_adapter():
    """So that a name which a release has moved is found there, and not in the middle of a start."""
    program = """
import pkgutil, sys
import tests.vllm_engine.conftest, vllm_ext
from dspark_plugin.runtime import hooks_in
from vllm_ext._entry import HOOKED_MODULES
assert not any(hook.mismatch() for hook in hooks_in(*HOOKED_MODULES))
loaded = {*sys.modules}
names = {module.name for module in pkgutil.walk_packages(vllm_ext.__path__, "vllm_ext.") if ".cpu" not in module.name}
assert names - loaded == {"vllm_ext._probe", "vllm_ext._requests"}, names - loaded  # programs of their own
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=CLEAN_ENV, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def test_a_dropped_release_stops_only_a_dspark_launch_under_the_plugin(monkeypatch):
    monkeypatch.setattr("dspark_plugin.runtime._releases.version", lambda engine: "0.34.2")
    for spec in (speculation(), {"model": str(PAIRS / "qwen3/drafter-markov")}):
        with pytest.raises(ValueError, match=r'this is vLLM 0.34.2. Upgrade it with pip install "vllm>=0.35,<0.37"'):
            configure(spec)
    assert configure(None).speculative_config is None
    assert configure({"model": str(PAIRS / "qwen3/target"), "num_speculative_tokens": 2}).speculative_config
    monkeypatch.setenv("DSPARK_PLUGIN", "off")
    assert configure(speculation()).speculative_config.method == "dspark"


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (Hook("vllm.v1.no_such_module:f"), "cannot be used"),
        (Hook("vllm.v1.request:Request.__init__", "request_id prompt_token_ids"), "also takes sampling_params"),
        (
            Hook("vllm.v1.request:Request.__init__", wrapper="vllm_ext.worker._graphs:note_replay"),
            "also takes prompt_token",
        ),
        (Hook("vllm.v1.request:Request.no_such_method"), "cannot be used"),
        (Hook("vllm.v1.request:Request", "num_computed_tokens no_such_field"), "has no no_such_field"),
        (Hook("vllm.v1.core.sched.scheduler:Scheduler.update_from_output", "output"), "takes (scheduler_output"),
    ],
)
def test_each_kind_of_mismatch_is_found(hook, message):
    assert message in hook.mismatch()


def test_on_a_mismatch_nothing_is_patched_and_options_fail():
    program = """
import tests.vllm_engine.conftest
import pkgutil, pytest
from tests.support import expected
from tests.vllm_engine.engines import configure, engine, speculation
from vllm.v1.worker.gpu.spec_decode.adaptive_verification import AdaptiveVerificationManager
from dspark_plugin.runtime import hooks_in
from vllm_ext._entry import HOOKED_MODULES

AdaptiveVerificationManager.get_num_tokens = lambda self, renamed: 0  # as a later release might
wrapped = [hook for hook in hooks_in(*HOOKED_MODULES) if hook.wrapper]
before = [pkgutil.resolve_name(hook.target) for hook in wrapped]
with engine(speculation()) as vllm:
    assert vllm.generate([expected()[0]["prompt_ids"]]) == [expected()[0]["output_ids"]]
assert before == [pkgutil.resolve_name(hook.target) for hook in wrapped]
with pytest.raises(ValueError, match="works with vLLM 0.35 and 0.36.*remove speculator_options"):
    configure(speculation(options={"policy": "fixed"}))
"""
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=CLEAN_ENV | PRIVATE_ENV, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    [warning] = [line for line in (result.stdout + result.stderr).splitlines() if "dspark-plugin works" in line]
    assert "vLLM 0.35 and 0.36" in warning
    assert "get_num_tokens takes (renamed)" in warning
