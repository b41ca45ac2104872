"""From a command line to a mode, through SGLang's real argument checks."""

import argparse
import inspect
import json
import os
import pkgutil
import sys
from unittest import mock

import pytest

from dspark_plugin.runtime import hooks_in
from dspark_plugin.scheduler._options import Options
from sglang_ext._entry import DOORS, PACKAGES, STEPWISE_PACKAGE
from tests.sglang_engine.servers import arguments, server, speculation, with_sglang
from tests.support import PAIRS, expected, with_config, write_json

MODE = "SGLANG_RAGGED_VERIFY_MODE"
ROWS = expected()[:3]


def in_sglang(check):
    """A test whose body runs where SGLang is loaded."""
    name = f"_body_of_{check.__name__}"
    check.__qualname__, globals()[name] = name, check

    def test(**fixtures):
        with_sglang(check, *(fixtures[parameter] for parameter in inspect.signature(check).parameters))

    test.__signature__, test.__doc__ = inspect.signature(check), check.__doc__
    return test


def resolved(*flags, **kwargs):
    """Everything that a launch does before it starts a scheduler."""
    from sglang.srt.server_args import prepare_server_args

    args = prepare_server_args(arguments(*flags, **kwargs))
    args.resolve_once()
    args.check_server_args()
    return args


def launch(*flags, **kwargs):
    return vars(resolved(*flags, **kwargs)).get("_dspark_launch")


def hooked(hook):
    return pkgutil.resolve_name(hook.target).__code__.co_name == "hooked"


@in_sglang
def test_every_hook_fits_this_sglang_and_is_applied_only_for_dspark():
    doors, hooks = hooks_in(*DOORS), hooks_in(*PACKAGES)
    wrapping = [hook for hook in hooks if hook.wrapper]
    assert [mismatch for hook in hooks_in(*PACKAGES, STEPWISE_PACKAGE) if (mismatch := hook.mismatch())] == []
    assert launch() is None
    assert all(hooked(hook) for hook in doors if hook.wrapper)
    with mock.patch.dict(os.environ, DSPARK_PLUGIN="off"):
        assert launch(*speculation()) is None
    assert [hook.target for hook in wrapping if hooked(hook)] == []
    assert launch(*speculation()).mode == "compact"
    assert [hook.target for hook in wrapping if not hooked(hook)] == []
    assert MODE not in os.environ


@in_sglang
def test_on_a_mismatch_nothing_is_patched_and_options_fail():
    from sglang.srt.speculative.dspark_components.dspark_planner import DSparkVerifyPlanner

    DSparkVerifyPlanner.schedule_layout = lambda self, renamed: None
    with mock.patch("sglang_ext._entry.logger") as logger:
        assert launch(*speculation()) is None
    assert "works with SGLang 1.0," in logger.warning.call_args.args[1]
    assert not any(hooked(hook) for hook in hooks_in(*PACKAGES) if hook.wrapper)
    with pytest.raises(ValueError, match="schedule_layout takes"):
        launch(*speculation(policy="auto"))


@in_sglang
def test_a_dspark_launch_on_a_dropped_release_stops_with_the_upgrade_step():
    from sglang.srt.server_args import ServerArgs

    from sglang_ext._entry import register

    upgrade = 'this is SGLang 0.5.23. Upgrade it with pip install "sglang>=1.0,<1.1"'
    mock.patch("dspark_plugin.runtime._releases.version", return_value="0.5.23").start()
    with pytest.raises(ValueError, match=upgrade):
        launch(*speculation())
    assert launch() is None
    with mock.patch.dict(os.environ, DSPARK_PLUGIN="off"):
        assert launch(*speculation()) is None

    del ServerArgs.resolve_once  # a release whose arguments the plugin cannot even hook
    with mock.patch("sys.argv", arguments(*speculation())):
        with pytest.raises(SystemExit, match=upgrade):
            register.__wrapped__()
        with mock.patch.dict(os.environ, DSPARK_PLUGIN="off"):
            register.__wrapped__()
    with mock.patch("sys.argv", arguments()):
        register.__wrapped__()


@in_sglang
def test_every_option_is_a_flag_and_a_wrong_one_names_the_right_one(tmp_path, steep):
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    assert all(
        f"--speculative-dspark-{name.replace('_', '-')} " in parser.format_help() for name in Options.model_fields
    )
    options = launch(*speculation(profile=steep["profile"], learn="false", min_user_tokens_per_s=20)).settings.options
    assert options == Options(profile=steep["profile"], learn=False, min_user_tokens_per_s=20)
    (config := tmp_path / "c.yaml").write_text("speculative-dspark-budget-fraction: 0.25\n")
    assert launch(*speculation(), "--config", config).settings.options.budget_fraction == 0.25
    for given, message in [
        ({"budget_fraction": 2}, "--speculative-dspark-budget-fraction is '2'"),
        ({"policy": "best"}, "should be 'auto', 'fixed', "),
        ({"policy": "auto", "budget_fraction": 0.5}, "set --speculative-dspark-policy to 'fixed'"),
        ({"profile": tmp_path / "absent"}, "cannot read"),
    ]:
        with pytest.raises(ValueError, match=message):
            launch(*speculation(**given))
    with pytest.raises(ValueError, match="need --speculative-algorithm DSPARK"):
        launch("--speculative-dspark-policy=auto")
    with mock.patch("sys.stderr") as stderr, pytest.raises(SystemExit):
        launch(*speculation(polcy="auto"))
    assert "did you mean --speculative-dspark-policy?" in stderr.write.call_args.args[0]


@in_sglang
def test_an_explicit_mode_is_honoured():
    for mode, policy in [("static", "auto"), ("compact", "auto"), ("cap-accept", "cap-accept")]:
        os.environ[MODE] = mode
        found = launch(*speculation())
        assert (found.mode, found.insisted, found.settings.options.policy) == (mode, True, policy)
    os.environ[MODE] = "static"
    with pytest.raises(ValueError, match=f"contradicts {MODE}=static"):
        launch(*speculation(budget_fraction=0.5))
    os.environ[MODE] = "compact"
    with pytest.raises(ValueError, match="LoRA"):  # as in stock
        launch(*speculation(), *LORA)


@in_sglang
def test_files_that_stock_sglang_never_opens_do_not_stop_the_launch(tmp_path):
    short = write_json(tmp_path / "sts.json", {"temperatures": [1, 2]})
    settings = launch(*speculation(sps_table_path=tmp_path / "absent", confidence_sts_path=short)).settings
    assert (settings.profile, settings.calibration.scale) == (None, (1,) * 7)


LORA = "--enable-lora", "--max-lora-rank=4", "--lora-target-modules", "q_proj"


def obstacle_for(*flags, graphs, **changes):
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view

    from sglang_ext.launch._arguments import Mode
    from sglang_ext.launch._modes import obstacle

    args = resolved(*speculation(), *flags)
    for kernels in ("sgl_kernel", "sgl_kernel.flash_attn"):  # a back end's module imports them, and nothing here calls
        sys.modules.setdefault(kernels, mock.MagicMock())
    view = argparse.Namespace(**{name: getattr(resolved_view(args), name) for name in args.__struct_fields__} | changes)
    return obstacle(Mode.COMPACT, view, model_config_of(args), graphs=graphs, has_confidences=True)


@in_sglang
def test_flashinfer_is_ragged_only_without_graphs_as_its_own_check_has_it():
    from sglang.srt.layers.attention.flashinfer_backend import FlashInferAttnBackend

    ragged = mock.Mock()  # a verify batch that holds a ragged layout
    with pytest.raises(NotImplementedError, match="does not support ragged verify in cuda graph"):
        FlashInferAttnBackend.init_forward_metadata_out_graph(mock.Mock(), ragged)
    assert "cannot replay a ragged batch" in obstacle_for(graphs=True, attention_backend="flashinfer")
    assert obstacle_for(graphs=False, attention_backend="flashinfer") is None
    assert "flashinfer" in obstacle_for(graphs=True, attention_backend="fa3", prefill_attention_backend="flashinfer")
    assert obstacle_for(graphs=True, attention_backend="fa3", decode_attention_backend="flashinfer") is None
    with mock.patch.object(FlashInferAttnBackend, "supports_ragged_verify_graph", True):
        assert "without waiting for the GPU" in obstacle_for(graphs=True, attention_backend="flashinfer")
        FlashInferAttnBackend.needs_cpu_seq_lens = False
        assert obstacle_for(graphs=True, attention_backend="flashinfer") is None


@in_sglang
def test_what_sglang_would_refuse_only_later_is_foreseen():
    assert obstacle_for(graphs=True, attention_backend="fa3") is None
    for changes, reason in [
        ({"attention_backend": "triton"}, "triton attention back end cannot take a ragged batch"),
        ({"enable_two_batch_overlap": True}, "two-batch overlap"),
        ({"disable_cuda_graph_padding": True}, "padding"),
        ({"attn_dp_size": 2}, "data-parallel"),
        ({"disaggregation_mode": "prefill"}, "only prefills"),
        ({"device": "npu"}, "does not know npu"),
    ]:
        assert reason in obstacle_for(graphs=True, **changes)
    with mock.patch("sglang_ext.launch._modes.mambaish_config"):
        assert "linear attention" in obstacle_for(graphs=False)


def widths_with(*flags, target=PAIRS / "qwen3/target", **changes):
    """`changes` are to arguments that SGLang would refuse on a CPU."""
    from sglang.srt.arg_groups.model_override_base import resolved_view

    def view(args):
        return argparse.Namespace(
            **{name: getattr(resolved_view(args), name) for name in args.__struct_fields__} | changes
        )

    with mock.patch("sglang_ext.launch._arguments.resolved_view", view):
        return launch(*speculation(), *flags, target=target).widths(7)


@in_sglang
def test_no_width_is_added_to_what_is_built_or_checked_for_one_window(tmp_path):
    assert widths_with() == [1, 16]
    assert widths_with(moe_a2a_backend="deepep") == [1]
    assert widths_with(cuda_graph_persistence="save") == []
    layers = {"kda_layers": [1, 2, 3], "full_attn_layers": [4], "num_heads": 2, "head_dim": 64}
    latent = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    kda = with_config(
        PAIRS / "qwen3/target",
        tmp_path / "kda",
        architectures=["KimiLinearForCausalLM"],
        model_type="kimi_linear",
        linear_attn_config=layers | {"short_conv_kernel_size": 4},
        **latent,
    )
    assert 1 in widths_with("--disable-radix-cache", target=kda)
    for flag in ("linear_attn_backend", "linear_attn_decode_backend", "linear_attn_verify_backend"):
        kernels = {"linear_attn_verify_backend": None, flag: "flashinfer"}
        assert widths_with("--disable-radix-cache", target=kda, **kernels) == []
    assert widths_with(linear_attn_backend="flashinfer") == [1, 16]


def test_every_back_end_in_the_table_exists_and_none_that_takes_ragged_graphs_is_left_out():
    import ast
    import importlib.util
    from pathlib import Path

    folder = Path(importlib.util.find_spec("sglang").origin).parent / "srt/layers/attention"
    capable = {
        node.name
        for path in folder.glob("*.py")
        if "supports_ragged_verify_graph" in path.read_text()
        for node in ast.parse(path.read_text()).body
        if "supports_ragged_verify_graph: bool = True" in ast.unparse(node)
    }
    listed = set(json.loads(with_sglang(print_back_ends).splitlines()[-1]))
    assert capable - listed == {"DeepseekV4HipRadixBackend"}  # chosen on ROCm under the name of dsv4
    assert listed - capable == {"FlashInferAttnBackend", "TorchAttention"}


def print_back_ends():
    from sglang_ext.launch._modes import RAGGED_BACKENDS

    print(json.dumps([path.partition(":")[2] for path in RAGGED_BACKENDS.values()]), flush=True)


@pytest.mark.parametrize("case", ["LoRA", "static", "a drafter of SGLang's own"])
def test_where_a_batch_cannot_be_ragged_the_server_starts_and_says_why(case, tmp_path):
    drafter = with_config(
        PAIRS / "qwen3/drafter-markov", tmp_path / "d", architectures=["LingDSparkModel"], enable_confidence_head=None
    )
    flags, env, reason = {
        "LoRA": ([*speculation(), *LORA], {}, "LoRA"),
        "static": (speculation(), {MODE: "static"}, f"{MODE} is static"),
        "a drafter of SGLang's own": (speculation(drafter), {}, "no confidence head"),
    }[case]
    with server(*flags, env=env) as sglang:
        with sglang.counted() as count:
            assert sglang.generate([row["prompt_ids"] for row in ROWS]) == [row["output_ids"] for row in ROWS]
        assert ("whole blocks, as in stock" if case == "static" else "one verify length") in sglang.startup_line
        assert reason in sglang.startup_line
    if case == "static":
        assert count["rounds"] == sum(len(row["accepted_drafts_per_round"]) for row in ROWS)
    assert (count["verified_tokens"] == 7 * count["rounds"]) == (case == "static")
    assert count["replayed_steps"] == count["steps"]
