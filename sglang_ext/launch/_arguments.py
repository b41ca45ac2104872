"""What the user asked for, read once in the launcher and carried to every process on SGLang's arguments."""

import copy
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view
from sglang.srt.configs.hybrid_arch import hybrid_kda_config, mambaish_config
from sglang.srt.environ import envs
from sglang.srt.speculative.ragged_verify import RaggedVerifyMode as Mode
from sglang.srt.speculative.ragged_verify import read_ragged_verify_mode

from dspark_plugin.drafter import Checkpoint, check_launch
from dspark_plugin.runtime import Hook, hook
from dspark_plugin.runtime.monitoring import Mode as Verifying
from dspark_plugin.runtime.serving import TREE_NODES, Settings, light_passes, wanted_widths
from dspark_plugin.scheduler import DraftPass, Options
from dspark_plugin.scheduler.confidence import COPY_SIZE, load_calibration
from dspark_plugin.scheduler.cost import load_profile
from dspark_plugin.support import InputError, first_sentence
from sglang_ext._flags import flag, in_flags
from sglang_ext._paths import ARGS, STEPWISE
from sglang_ext.launch._algorithms import (
    as_chain,
    as_copies_alone,
    as_dflash,
    chain_obstacle,
    has_room_past,
    has_typed_window,
)
from sglang_ext.launch._trees import tree_obstacle
from sglang_ext.models import serve_drafter_of

RELIES_ON = (
    Hook(
        ARGS,
        "speculative_dspark_sps_table_path speculative_dspark_confidence_sts_path speculative_attention_mode "
        "prefill_attention_backend decode_attention_backend disaggregation_mode attn_dp_size attn_cp_size dcp_size "
        "ep_size enable_hisparse enable_two_batch_overlap disable_cuda_graph_padding disable_overlap_schedule "
        "model_path revision served_model_name device quantization kv_cache_dtype tp_size enable_metrics "
        "speculative_draft_model_path speculative_draft_model_revision speculative_num_draft_tokens attention_backend "
        "enable_lora lora_paths moe_a2a_backend cuda_graph_persistence enable_nvidia_megakernel enable_amd_monokernel "
        "linear_attn_backend linear_attn_decode_backend linear_attn_verify_backend elastic_ep_backend dwdp_size",
    ),
    Hook(
        "sglang.srt.environ:Envs",
        "SGLANG_RAGGED_VERIFY_MODE SGLANG_DSPARK_STS_COLLECT_PATH SGLANG_DSPARK_ENABLE_SPS_RECORD "
        "SGLANG_DSPARK_USE_GREEDY_DRAFT SGLANG_SIMULATE_ACC_LEN SGLANG_OPT_USE_ONLINE_COMPRESS "
        "SGLANG_SCHEDULER_SKIP_ALL_GATHER",
    ),
    Hook("sglang.srt.configs.hybrid_arch:hybrid_kda_config", "model_config"),
)

logger = logging.getLogger(__name__)

MODE_VARIABLE = "SGLANG_RAGGED_VERIFY_MODE"
# Model types whose own kernels or defaults SGLang gives up for any mode but static.
SPECIAL_MODELS = ("deepseek_v41", "inkling", "kimi_k3", "minimax_m3", "muse_spark")
MEGAKERNELS = ("enable_nvidia_megakernel", "enable_amd_monokernel")
_ANY_LENGTH = {None, "fa3", "fa4", "flashinfer", "triton", "trtllm_mha", "dspark_cpu"}
_ENGINE_FILES = {
    "profile": "speculative_dspark_sps_table_path",
    "calibration": "speculative_dspark_confidence_sts_path",
}


@dataclass(kw_only=True)
class SglangLaunch:
    settings: Settings
    mode: Mode
    reason: str
    insisted: bool
    """The user set the mode, so it is not the plugin's to change."""
    no_widths: str | None
    """Why no step can be narrower than SGLang's own window, if so."""
    has_drafter: bool = True
    is_stepwise: bool = False
    """The drafter is MTP or EAGLE."""
    in_lockstep: bool = False
    """Data-parallel ranks take each step together."""
    may_use_head: bool = True
    has_room_for_light_passes: bool = True
    copy_size: int = 0
    """The most slots of a copy that SGLang keeps room for, or 0 if nothing is copied."""

    tree_nodes: tuple[int, ...] = ()
    """The sizes of the trees that it keeps room for."""
    why_no_trees: str = "this launch takes no step wider than a block"

    def give_up_trees(self, reason: str) -> None:
        self.tree_nodes, self.why_no_trees = (), reason

    @property
    def widest_window(self) -> int:
        return 1 + max((self.copy_size, *self.tree_nodes))

    @property
    def verifying(self) -> Verifying:
        """With one length for the batch, SGLang itself stays in its default mode."""
        if self.mode is not Mode.STATIC:
            return Verifying.RAGGED
        return Verifying.WHOLE if self.no_widths else Verifying.UNIFORM

    def widths(self, block_size: int) -> list[int]:
        """Those to add to SGLang's own. Beside ragged graphs, only a plain step and a long copy need one."""
        options = self.settings.options
        may_be_plain = options.policy in ("auto", "plain") or options.control
        if self.no_widths or (self.mode is not Mode.STATIC and (self.in_lockstep or not may_be_plain)):
            return []
        wanted = wanted_widths(options, block_size) if self.mode is Mode.STATIC else [1]
        wide = [self.copy_size + 1] * (self.copy_size > block_size)
        return [width for width in wanted if width <= block_size] + wide

    def light_passes(self, block_size: int, max_requests: int) -> list[DraftPass]:
        """They need all that a narrower step does: attention that takes any length, and room for their graphs."""
        if (
            self.no_widths
            or self.in_lockstep
            or self.is_stepwise
            or not (self.has_drafter and self.has_room_for_light_passes)
        ):
            return []
        return light_passes(self.settings.options, block_size, max_requests, shortlist=True, short=True)

    def require_widths(self, built: Any, block_size: int) -> None:
        """One length is of no use without the first of its widths."""
        wanted = self.widths(block_size)
        if self.verifying is Verifying.UNIFORM and wanted and wanted[0] not in built:
            built.drop(*built)
            self.fall_back("the graphs of a narrower step could not be captured")

    @property
    def may_fall_back(self) -> bool:
        return not (self.insisted or self.is_stepwise) and self.verifying is not Verifying.WHOLE

    def fall_back(self, reason: str, *, to_stock: bool = False) -> None:
        """To the next best mode, for the rest of this scheduler's process."""
        if to_stock or self.mode is Mode.STATIC:
            self.no_widths = reason
            self.give_up_trees(reason)
        self.mode, self.reason = Mode.STATIC, reason
        os.environ[MODE_VARIABLE] = self.mode.value
        self.settle()

    def settle(self) -> None:
        if self.verifying is Verifying.WHOLE:
            assert self.no_widths is not None
            if self.no_widths not in self.reason:
                self.reason += f", and {self.no_widths}"
            self.require_whole_blocks_suffice(self.reason)

    def require_whole_blocks_suffice(self, reason: str) -> None:
        if not self.has_drafter:
            raise InputError(f"COPY needs steps of other lengths, and has none because {reason}. Use NGRAM instead")
        if self.is_stepwise:
            raise InputError(f"The plugin cannot choose this drafter's lengths, because {reason}. Remove its flags")
        with in_flags():
            self.settings.require_whole_blocks_suffice(reason)


def launch_of(server_args: Any) -> SglangLaunch | None:
    """None unless the plugin schedules this launch. Every hook is inert without it."""
    return vars(server_args).get("_dspark_launch")


def resolve_with_launch(resolve: Callable[[Any], None], args: Any, typed: dict[str, Any]) -> None:
    if args.speculative_algorithm.upper() in STEPWISE:
        return _resolve_stepwise(resolve, args, typed)
    if args.speculative_algorithm.upper() == "DFLASH":
        as_dflash(args)
    has_drafter = args.speculative_algorithm.upper() != "COPY"
    args.speculative_algorithm, may_widen = "DSPARK", has_drafter or not has_typed_window(args)
    if has_drafter:
        serve_drafter_of(args)
    else:
        as_copies_alone(args)
    insisted = MODE_VARIABLE in os.environ
    implied = _implied_options(args, typed, read_ragged_verify_mode() if insisted else None)
    with in_flags():
        options = Options.parse(implied | typed)
        if not has_drafter:
            options.require_no_drafter_needed()
        if options.control and options.policy == "cap-accept":
            raise InputError("SGLang builds policy cap-accept into its graphs, so 'control' cannot go with it")
    mode = Mode.CAP_ACCEPT if options.policy == "cap-accept" else Mode.COMPACT
    reason = "the attention back end and every feature in use allow it"
    if insisted:
        wanted, mode, reason = mode, read_ragged_verify_mode(), f"{MODE_VARIABLE} is {os.environ[MODE_VARIABLE]}"
        contradicts = [
            flag(name) for name in typed if name not in ("copy", "tree", "control") or getattr(options, name)
        ]
        if contradicts and mode is not wanted and (mode, options.policy) != (Mode.CAP_ACCEPT, "fixed"):
            raise InputError(f"{contradicts[0]} contradicts {MODE_VARIABLE}={mode.value}: remove one of them")
    else:
        for field in _ENGINE_FILES.values():  # the plugin reads them, and SGLang would stop at one that it cannot
            setattr(args, field, None)
        if refusal := _refusal(resolve, args, mode):
            mode, reason = Mode.STATIC, refusal
    with _mode(mode):
        resolve(args)

    resolved, target = resolved_view(args), model_config_of(args)
    block_size = resolved.speculative_num_draft_tokens - 1
    if has_drafter:
        check_launch(
            Checkpoint(resolved.speculative_draft_model_path, resolved.speculative_draft_model_revision),
            target.hf_text_config.to_dict(),
            dtype=str(target.dtype),
            block_size=block_size,
            warn=logger.warning,
        )
    for option, read in (("profile", load_profile), ("calibration", lambda path: load_calibration(path, block_size))):
        if option in implied and option not in typed:
            try:
                read(getattr(options, option))
            except InputError as error:  # stock SGLang starts with such a file, since by default it reads neither
                logger.warning("Ignoring --%s: %s.", _ENGINE_FILES[option].replace("_", "-"), error)
                options = options.model_copy(update={option: None})
    settings = Settings.read(options, block_size, typed=typed)
    no_widths = reason if insisted and mode is Mode.STATIC else _width_obstacle(resolved, target, options)
    launch = SglangLaunch(
        settings=settings,
        mode=mode,
        reason=reason,
        insisted=insisted,
        no_widths=no_widths,
        has_drafter=has_drafter,
        in_lockstep=resolved.attn_dp_size > 1,
    )
    return _attach(launch, args, may_widen=may_widen)


def _resolve_stepwise(resolve: Callable[[Any], None], args: Any, typed: dict[str, Any]) -> None:
    with in_flags():
        options = Options.parse(typed)
        if "draft_window" in typed or options.policy == "cap-accept":
            raise InputError(f"{'draft_window' if 'draft_window' in typed else 'policy'!r} is for a DSpark drafter")
    as_chain(args)
    with _mode(Mode.STATIC):
        resolve(args)
    resolved = resolved_view(args)
    launch = SglangLaunch(
        settings=Settings.read(options, resolved.speculative_num_steps, typed=typed),
        mode=Mode.STATIC,
        reason="SGLang verifies this drafter at one length",
        insisted=False,
        no_widths=chain_obstacle(resolved) or _width_obstacle(resolved, model_config_of(args), options),
        is_stepwise=True,
    )
    if launch.no_widths:
        launch.require_whole_blocks_suffice(launch.no_widths)
    _attach(launch, args, may_widen=True)


def _attach(launch: SglangLaunch, args: Any, *, may_widen: bool) -> None:
    resolved, target = resolved_view(args), model_config_of(args)
    block_size = resolved.speculative_num_draft_tokens - 1
    vars(args)["_dspark_launch"] = launch
    launch.settle()
    if launch.verifying is Verifying.WHOLE:
        return
    # Ranks in lockstep would each set their own limits on a wide step.
    keeps_to_the_block = launch.no_widths or launch.in_lockstep or _keeps_to_the_block(resolved, target, block_size)
    if launch.settings.options.may_copy:
        launch.copy_size = max(block_size, COPY_SIZE * (may_widen and not keeps_to_the_block))
    if launch.is_stepwise or not launch.has_drafter:
        launch.give_up_trees("only a DSpark or DFlash drafter gives a tree in one pass")
    elif launch.settings.options.may_branch and not keeps_to_the_block:
        # A hybrid keeps a state for each slot of its widest window, for every request. So trees must not widen that.
        launch.tree_nodes = tuple(each for each in TREE_NODES if each <= COPY_SIZE or not mambaish_config(target))
        if reason := tree_obstacle(resolved, target):
            launch.give_up_trees(reason)


@hook("sglang.srt.speculative.spec_info:SpeculativeAlgorithm.resolve_max_speculative_num_draft_tokens", "server_args")
def widest_window(original: Callable[[Any, Any], int | None], algorithm: Any, server_args: Any) -> int | None:
    """SGLang sizes its pools and each request's look-ahead by this."""
    tokens, launch = original(algorithm, server_args), launch_of(server_args)
    return max(tokens, launch.widest_window) if tokens and launch else tokens


def _keeps_to_the_block(args: Any, target: Any, block_size: int) -> bool:
    """These have no room for a state for each slot, or have kernels and buffers that are built for the block's size."""
    back_ends = {args.attention_backend, args.prefill_attention_backend, args.decode_attention_backend}
    special = mambaish_config(target) and not has_room_past(args, target.hf_text_config.to_dict(), block_size)
    dispatches = args.moe_a2a_backend != "none"  # SGLang has checked the dispatcher's capacity only for the block
    return bool(special or dispatches or args.enable_lora or args.lora_paths or back_ends - _ANY_LENGTH)


def _width_obstacle(args: Any, target: Any, options: Options) -> str | None:
    model_type = target.hf_config.model_type
    linear_kernel = args.linear_attn_verify_backend or args.linear_attn_decode_backend or args.linear_attn_backend
    in_the_way = {
        f"the kernels of {model_type} may expect": model_type.startswith(SPECIAL_MODELS),
        "DeepSeek-V4's attention is built for one window": model_type.startswith("deepseek_v4"),
        "this server only prefills": args.disaggregation_mode == "prefill",
        "a megakernel runs the step": any(getattr(args, name, False) for name in MEGAKERNELS),
        f"the plugin does not know {args.device}": args.device not in ("cuda", "cpu"),
        "these data-parallel ranks cannot agree on a length": args.attn_dp_size > 1 and not _ranks_stay_in_step(args),
        "context parallelism splits a batch by its lengths": max(args.attn_cp_size, args.dcp_size) > 1,
        "HiSparse prepares a full window": args.enable_hisparse,
        "two-batch overlap is built for one window": args.enable_two_batch_overlap,
        # It keeps each request's place in its states in the attention back end, of which each width has its own.
        "FlashInfer's KDA kernel is built for one window": linear_kernel == "flashinfer"
        and hybrid_kda_config(target) is not None,
        "a saved set of CUDA graphs holds one window": args.cuda_graph_persistence is not None,
        "policy cap-accept needs SGLang's mode of that name": options.policy == "cap-accept",
    }
    return next((reason for reason, applies in in_the_way.items() if applies), None)


def _ranks_stay_in_step(args: Any) -> bool:
    """With any of these, a rank may leave, or take a step that the others do not."""
    return not (args.elastic_ep_backend or args.dwdp_size > 1 or envs.SGLANG_SCHEDULER_SKIP_ALL_GATHER.get())


def _implied_options(args: Any, typed: dict[str, Any], mode: Mode | None) -> dict[str, Any]:
    """SGLang's own flags and variables, as the plugin's options."""
    implied = {option: path for option, field in _ENGINE_FILES.items() if (path := getattr(args, field))}
    if "budget_fraction" in typed:
        return implied
    if mode is Mode.CAP_ACCEPT:
        return implied | {"policy": "cap-accept"}
    # Its recorder takes a trimmed slot for a rejected one, and its simulated acceptance may run past a cut.
    recording = envs.SGLANG_DSPARK_STS_COLLECT_PATH.get() or envs.SGLANG_DSPARK_ENABLE_SPS_RECORD.get()
    return implied | ({"policy": "fixed"} if recording or envs.SGLANG_SIMULATE_ACC_LEN.get() > 0 else {})


def _refusal(resolve: Callable[[Any], None], args: Any, mode: Mode) -> str | None:
    """SGLang's own checks decide, on a copy. So a restriction that a new release adds is honoured unchanged."""
    trial, environment, silenced = copy.deepcopy(args), dict(os.environ), logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with _mode(mode):
            resolve(trial)
            trial.check_server_args()
        model_type = model_config_of(trial).hf_config.model_type
    except Exception as error:  # if the mode was not the cause, the real resolution raises it again
        return f"SGLang refuses any other here ({first_sentence(error)})"
    finally:
        logging.disable(silenced)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
    if model_type.startswith(SPECIAL_MODELS):
        return f"the kernels of {model_type} may expect them; set {MODE_VARIABLE}=compact to schedule anyway"
    return None


@contextmanager
def _mode(mode: Mode) -> Iterator[None]:
    """Only for a while, or a later engine of this process would take it for the user's choice."""
    with envs.SGLANG_RAGGED_VERIFY_MODE.override(mode.value):
        yield


@hook(f"{ARGS}.check_server_args")
def check_arguments(original: Callable[[Any], None], args: Any) -> None:
    if not (launch := launch_of(args)):
        return original(args)
    with _mode(launch.mode):
        return original(args)
