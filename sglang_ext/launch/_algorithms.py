"""The algorithms that the plugin schedules apart from DSpark. All but MTP and EAGLE run on SGLang's DSpark worker."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.utils import get_device_memory_capacity
from transformers import PretrainedConfig

from dspark_plugin.drafter import dialect_of, text_config
from dspark_plugin.runtime import Hook
from dspark_plugin.runtime.serving import block_for_copies, has_room_for_states
from dspark_plugin.scheduler.confidence import COPY_SIZE
from dspark_plugin.support import InputError
from sglang_ext._paths import ARGS
from sglang_ext.models import is_dflash2

_RUNTIMES = "SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH", "SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION"
RELIES_ON = (
    Hook("sglang.srt.environ:Envs", " ".join(_RUNTIMES)),
    Hook(
        ARGS,
        "speculative_num_steps speculative_eagle_topk speculative_adaptive speculative_use_rejection_sampling "
        "speculative_accept_threshold_single speculative_accept_threshold_acc pp_size",
    ),
    Hook(ARGS, "speculative_dspark_block_size enable_linear_replayssm_spec"),
    Hook(ARGS, "speculative_dflash_block_size speculative_dflash_draft_kv_ring speculative_draft_window_size"),
    Hook("sglang.srt.utils:get_device_memory_capacity"),
)

_DEFAULT_REQUESTS, _DEFAULT_STEPS = 48, 3
"""Both are SGLang's."""
_RECURRENT_KEYS = "linear_", "mamba_", "ssm_"


def has_typed_window(args: Any) -> bool:
    return args.speculative_num_draft_tokens is not None or args.speculative_dspark_block_size is not None


def as_copies_alone(args: Any) -> None:
    """SGLang wants a drafter's config, and is shown the target's. No weights are loaded from it."""
    if args.speculative_draft_model_path is not None:
        raise InputError(
            "COPY takes no --speculative-draft-model-path. Leave that out, or name the drafter's algorithm"
        )
    args.speculative_draft_model_path, args.speculative_draft_model_revision = args.model_path, args.revision
    if not has_typed_window(args):
        target = text_config(PretrainedConfig.get_config_dict(args.model_path, revision=args.revision)[0])
        is_recurrent = any(key.startswith(_RECURRENT_KEYS) for key in target)
        args.speculative_dspark_block_size = block_for_copies(not is_recurrent or has_room_past(args, target, 0))


def as_dflash(args: Any) -> None:
    """A DFlash drafter is a DSpark one with other heads, or none."""
    if path := args.speculative_draft_model_path:
        config = PretrainedConfig.get_config_dict(path, revision=args.speculative_draft_model_revision)[0]
        if not (dialect_of(config) or is_dflash2(config)):
            named = config.get("architectures")
            raise InputError(f"{path} is a {named}, which only stock DFLASH runs. Remove the plugin's flags")
    for name in ("speculative_dflash_draft_kv_ring", "speculative_draft_window_size"):
        if getattr(args, name):
            raise InputError(f"--{name.replace('_', '-')} is for stock DFLASH. Remove it, or the plugin's flags")
    if args.speculative_num_draft_tokens is None:
        args.speculative_num_draft_tokens = args.speculative_dflash_block_size
    if args.speculative_num_draft_tokens is not None:  # under DFLASH it overrides the checkpoint's
        args.speculative_dspark_block_size = args.speculative_num_draft_tokens - 1


def as_chain(args: Any) -> None:
    """For some targets SGLang would draft a tree by default."""
    sizes = "speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens"
    if all(getattr(args, name) is None for name in sizes):
        args.speculative_num_steps, args.speculative_num_draft_tokens = _DEFAULT_STEPS, _DEFAULT_STEPS + 1
    args.speculative_eagle_topk = args.speculative_eagle_topk or 1


def chain_obstacle(args: Any) -> str | None:
    """Why the plugin cannot schedule this launch of MTP or EAGLE, if so. `args` is SGLang's resolved view."""
    thresholds = args.speculative_accept_threshold_single, args.speculative_accept_threshold_acc
    in_the_way = {
        "with --speculative-eagle-topk above 1 it drafts a tree": args.speculative_eagle_topk > 1,
        "--speculative-adaptive chooses them too": args.speculative_adaptive,
        "it knows only SGLang's default rule of acceptance": args.speculative_use_rejection_sampling
        or min(thresholds) < 1,
        "this launch has pipeline stages or data-parallel attention": max(args.pp_size, args.attn_dp_size) > 1,
        "SGLang's own runtime takes over parts of the step": any(getattr(envs, name).get() for name in _RUNTIMES),
    }
    return next((reason for reason, applies in in_the_way.items() if applies), None)


def has_room_past(args: Any, target: Any, block_size: int) -> bool:
    """For the recurrent states of a whole copy's slots. SGLang keeps them for every request that it could run."""
    states = (args.max_running_requests or _DEFAULT_REQUESTS) * (COPY_SIZE - block_size)
    device_bytes = (get_device_memory_capacity(args.device) or 0) * 2**20 * args.tp_size
    # ReplaySSM has a ring of a fixed length in place of those states.
    return not args.enable_linear_replayssm_spec and has_room_for_states(
        target, states=states, device_bytes=device_bytes
    )
