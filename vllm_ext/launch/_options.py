"""What the user asked for, read once in the front end and carried to every process on vLLM's config."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from dspark_plugin.drafter import Checkpoint, added_window, check_launch
from dspark_plugin.runtime import Hook
from dspark_plugin.runtime.monitoring import Mode
from dspark_plugin.runtime.serving import Settings, block_for_copies
from dspark_plugin.scheduler import Options
from dspark_plugin.support import InputError
from vllm_ext._names import ARGUMENTS, CONFIG, COPY_METHOD, SPECULATION
from vllm_ext.launch import _sampled
from vllm_ext.launch._checkpoints import add_window, may_share_blocks
from vllm_ext.launch._methods import as_ngram, is_ours
from vllm_ext.launch._targets import has_room_past, longest_copy, special_family

logger = logging.getLogger("vllm.dspark_plugin")

# The rules of rejection that keep the target's law, under which a block may be cut and its slots are labelled alike.
EXACT_REJECTION = ("standard", "block")

_MODEL, _PARALLEL = "vllm.config.model:ModelConfig", "vllm.config.parallel:ParallelConfig"
RELIES_ON = (
    Hook(ARGUMENTS, "attention_backend attention_config disable_hybrid_kv_cache_manager kv_transfer_config"),
    Hook(ARGUMENTS, "watermark_config spec_tokens"),
    Hook(CONFIG, "cache_config compilation_config kv_transfer_config model_config parallel_config scheduler_config"),
    Hook(CONFIG, "speculative_config max_concurrent_batches num_speculative_tokens"),
    Hook(SPECULATION, "method model revision draft_model_config target_model_config target_parallel_config"),
    Hook(SPECULATION, "num_speculative_tokens num_speculative_tokens_per_batch_size enable_adaptive_verification"),
    Hook(SPECULATION, "speculator_options use_local_argmax_reduction prefill_context_kv_only"),
    Hook(SPECULATION, "rejection_sample_method draft_sample_method"),
    Hook(_MODEL, "model revision dtype quantization architecture registry hf_config hf_text_config enable_sleep_mode"),
    Hook(_MODEL, "is_moe is_hybrid is_attention_free use_mla"),
    Hook(_PARALLEL, "tensor_parallel_size pipeline_parallel_size data_parallel_size use_ubatching enable_elastic_ep"),
    Hook(_PARALLEL, "decode_context_parallel_size prefill_context_parallel_size enable_fault_tolerance"),
    Hook("vllm.platforms.interface:Platform", "device_name is_cuda is_tpu is_out_of_tree"),
)


@dataclass(frozen=True, kw_only=True)
class GraphSizing:
    """What held when vLLM first worked out the sizes of its graphs."""

    ragged: bool
    max_requests: int | None
    """The user's own limit on a decode graph, if there is one."""
    typed: bool
    """The user has set sizes or limits of any kind."""


@dataclass(kw_only=True)
class VllmLaunch:
    settings: Settings
    block_size: int
    has_drafter: bool = True
    copy_size: int = 0
    """0 if nothing is copied."""
    asked_for_ragged: bool
    """The user set `enable_adaptive_verification`; without the plugin it would be off."""
    mode: Mode = Mode.RAGGED
    reason: str = "the attention back end and every feature in use allow it"
    first_choice: tuple[Mode, str] = (mode, reason)
    window: int | None = None
    """Added to the drafter's layers."""
    sampling_defaults: dict[str, Any] = field(default_factory=dict)
    sizing: GraphSizing | None = None
    info: dict[str, str] | None = None
    """For `dspark_info`, once the engine core has started."""

    @property
    def has_wide_steps(self) -> bool:
        return self.copy_size > self.block_size

    def settle(self, spec: Any, mode: Mode, reason: str) -> None:
        self.mode, self.reason = mode, reason
        spec.enable_adaptive_verification = mode is Mode.RAGGED

    def give_up_ragged(self, spec: Any, reason: str) -> None:
        if steps_in_lockstep(spec) and not may_share_a_length(spec):
            self.settle(spec, Mode.WHOLE, f"{reason}, and these data-parallel ranks cannot agree on a length")
        else:
            self.settle(spec, Mode.UNIFORM, reason)

    def require_options_honoured(self, spec: Any) -> None:
        with naming_the_options():
            if self.mode is Mode.WHOLE:
                self.settings.require_whole_blocks_suffice(self.reason)
            elif self.has_drafter and steps_in_lockstep(spec):
                self.settings.require_drafting_suffices()

    def step_down(self, spec: Any, refusal: Exception) -> bool:
        """Take the next best mode, if there is one."""
        # Its first sentence. The rest is advice to turn adaptive verification off.
        cause = str(refusal.errors()[0]["msg"] if isinstance(refusal, ValidationError) else refusal)
        cause = re.split(r"[.;](?:\s|$)", cause.removeprefix("Value error, "))[0]
        if self.mode is Mode.RAGGED:
            self.give_up_ragged(spec, f"vLLM refuses ragged batches here ({cause})")
        elif self.mode is Mode.UNIFORM and self.has_wide_steps:  # the size may have been the cause
            self.copy_size = self.block_size
            self.settle(spec, *self.first_choice)
        elif self.mode is Mode.UNIFORM:
            self.settle(spec, Mode.WHOLE, f"vLLM refuses any other mode here ({cause})")
        else:
            return False
        return True


@contextmanager
def naming_the_options() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"speculator_options: {error}") from None


def steps_in_lockstep(spec: Any) -> bool:
    """The data-parallel ranks of an MoE model take each step together."""
    return spec.target_parallel_config.data_parallel_size > 1 and spec.target_model_config.is_moe


def may_share_a_length(spec: Any) -> bool:
    """Ranks that step together can, unless one may leave the group, or micro-batching needs a whole block."""
    parallel = spec.target_parallel_config
    return steps_in_lockstep(spec) and not (
        parallel.enable_elastic_ep or parallel.enable_fault_tolerance or parallel.use_ubatching
    )


def launch_of(vllm_config: Any) -> VllmLaunch | None:
    """None unless the plugin schedules this launch. Every hook is inert without it."""
    return getattr(getattr(vllm_config, "speculative_config", None), "dspark_launch", None)


def build_stock_config(build: Callable[[], Any], args: Any, typed: dict[str, Any]) -> Any:
    """Let vLLM build its own config, without our options, which it would refuse."""
    if misplaced := sorted(typed.keys() & Options.model_fields.keys()):
        raise InputError(f'{misplaced[0]!r} is an option of dspark-plugin: put it under "speculator_options"')
    copies_alone = typed.get("method") == COPY_METHOD
    if typed.get("speculator_options") is None and not copies_alone:
        return build()
    as_given = args.speculative_config
    args.speculative_config = {key: value for key, value in typed.items() if key != "speculator_options"}
    if copies_alone:
        args.speculative_config = as_ngram(args.speculative_config, args)
    try:
        spec = build()
    finally:
        args.speculative_config = as_given
    # The method may have been left to the checkpoint. If it is another, its refusal is vLLM's to give.
    return spec if is_ours(spec, typed) else build()


def attach(spec: Any, typed: dict[str, Any], args: Any, *, earlier: Any = None) -> None:
    """`earlier` is the config of a try that vLLM refused, and holds the mode to try next."""
    if earlier is None:
        launch = _read(spec, typed, args)
        launch.sampling_defaults = _sampled.defaults(spec, typed, args)
        launch.copy_size, launch.first_choice = _copy_size(spec, launch, typed, args), (launch.mode, launch.reason)
    else:
        spec.dspark_launch = launch = replace(earlier.dspark_launch, sizing=None)
        launch.settle(spec, launch.mode, launch.reason)
    if launch.mode is Mode.WHOLE:  # the last resort is stock's launch
        launch.sampling_defaults, launch.copy_size = {}, 0
    spec.num_speculative_tokens = max(launch.block_size, launch.copy_size)
    for name, value in launch.sampling_defaults.items():
        setattr(spec, name, value)
    shares = may_share_blocks(spec, args)
    # Servers that pass each other KV blocks must agree on the hybrid manager, whatever their modes and plugins.
    may_switch = args.kv_transfer_config is None or args.disable_hybrid_kv_cache_manager
    by_default = shares and may_switch and launch.mode is not Mode.WHOLE
    if launch.window and (by_default or "draft_window" in launch.settings.typed):
        add_window(spec, launch.window)
        if shares:
            args.disable_hybrid_kv_cache_manager = True


def _read(spec: Any, typed: dict[str, Any], args: Any) -> VllmLaunch:
    """Read the options and their files, and choose the mode as far as it can be known now."""
    given, has_drafter = typed.get("speculator_options"), typed.get("method") != COPY_METHOD
    if not has_drafter and "num_speculative_tokens" not in typed and args.spec_tokens is None:
        spec.num_speculative_tokens = block_for_copies(has_room_past(spec, args, block_size=0))
    with naming_the_options():
        options = Options.parse({} if given is None else given)
        if not has_drafter:
            options.require_no_drafter_needed()
        settings = Settings.read(options, spec.num_speculative_tokens)
        window = added_window(getattr(spec, "dspark_description", None), options.draft_window)
    only_prefills = spec.prefill_context_kv_only or getattr(spec, "prefill_skip_draft_verification", False)
    turned_off = "enable_adaptive_verification" in typed and not spec.enable_adaptive_verification
    if spec.method == "dspark":
        check_launch(
            Checkpoint(spec.draft_model_config.model, spec.revision),
            spec.target_model_config.hf_text_config.to_dict(),
            dtype=str(spec.draft_model_config.dtype),
            block_size=spec.num_speculative_tokens,
            warn=logger.warning,
        )
    spec.dspark_launch = launch = VllmLaunch(
        settings=settings,
        block_size=spec.num_speculative_tokens,
        has_drafter=has_drafter,
        asked_for_ragged=spec.enable_adaptive_verification,
        window=window,
    )

    parallel = spec.target_parallel_config
    insisted = launch.asked_for_ragged or bool(settings.typed - {"draft_window", "copy", "tree", "shortlist"})
    if only_prefills:
        launch.settle(spec, Mode.WHOLE, "this server only prefills, and verifies no drafts")
    elif turned_off:
        launch.settle(spec, Mode.WHOLE, "enable_adaptive_verification is false")
    elif spec.use_local_argmax_reduction and not getattr(
        spec.draft_model_config.hf_config, "enable_confidence_head", False
    ):
        launch.settle(spec, Mode.WHOLE, "with use_local_argmax_reduction, this drafter gives no confidences")
    elif not insisted and spec.rejection_sample_method not in EXACT_REJECTION:
        launch.settle(
            spec,
            Mode.WHOLE,
            f"what rejection_sample_method {spec.rejection_sample_method!r} accepts is set for whole blocks; "
            "set enable_adaptive_verification to true to schedule anyway",
        )
    elif not has_drafter and not launch.asked_for_ragged and (family := special_family(spec)):
        launch.give_up_ragged(spec, f"the kernels of {family} may refuse ragged batches")
    elif not insisted and (family := special_family(spec)):
        launch.settle(
            spec,
            Mode.WHOLE,
            f"the kernels of {family} may expect them; set enable_adaptive_verification to true to schedule anyway",
        )
    elif not launch.asked_for_ragged and (parallel.use_ubatching or parallel.prefill_context_parallel_size > 1):
        launch.give_up_ragged(spec, "micro-batching and prefill context parallelism split a batch by its lengths")
    else:
        spec.enable_adaptive_verification = True
    return launch


def _copy_size(spec: Any, launch: VllmLaunch, typed: dict[str, Any], args: Any) -> int:
    if not launch.settings.options.may_copy:
        return 0
    if spec.rejection_sample_method not in EXACT_REJECTION or getattr(args, "watermark_config", None):
        reason = "its rule of rejection, or its watermark, expects the drafter's own tokens"
        if not launch.has_drafter:
            raise InputError(f"method {COPY_METHOD!r} cannot be used here: {reason}. Leave that setting out")
        launch.settings.require_no_copies(reason)
        return 0
    is_users_limit = not launch.has_drafter and ("num_speculative_tokens" in typed or args.spec_tokens is not None)
    if is_users_limit or steps_in_lockstep(spec):
        return launch.block_size
    return max(launch.block_size, longest_copy(spec, args, launch.block_size))
