"""EngineServer arguments for a CPU: the defaults that need no flag, and a way past DSpark's check of the device."""

import os
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt.arg_groups import choices, speculative_hook
from sglang.srt.layers.attention.attention_registry import register_attention_backend

from dspark_plugin.runtime import Hook, cpu_captures_graphs, install, swapped
from sglang_ext._paths import STEPWISE

BACKEND = "dspark_cpu"
_GRAPH_REQUESTS = 8
_RENDEZVOUS = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"
_RENDEZVOUS_PREFIX = f"file://{Path(tempfile.gettempdir(), 'dspark-rendezvous-')}"

_HOOKS = (
    Hook("sglang.srt.server_args:ServerArgs.resolve_once", wrapper=f"{__name__}:resolve"),
    Hook("sglang.srt.arg_groups.speculative_hook:_handle_dspark", "server_args", f"{__name__}:as_if_on_gpu"),
    Hook("sglang.srt.arg_groups.speculative_hook:_handle_eagle_family", "server_args", f"{__name__}:as_if_on_gpu"),
    Hook("sglang.srt.utils.custom_op:_call_directly_in_eager", "op_func op", f"{__name__}:as_python"),
)


def accept_cpu() -> None:
    if mismatches := install(_HOOKS):
        raise SystemExit(f"DSPARK_CPU does not fit this SGLang: {mismatches[0]}")  # SGLang only logs an Exception
    choices.add_attention_backend_choices([BACKEND])
    choices.add_draft_attention_backend_choices([BACKEND])
    register_attention_backend(BACKEND)(_attention)


def as_python(original: Callable[..., Any], op_func: Callable[..., Any], op: Any) -> Callable[..., Any]:
    """SGLang registers its own operators for another device than this one."""
    return op_func


def _attention(runner: Any) -> Any:
    from sglang_ext.cpu._attention import TorchAttention

    return TorchAttention(runner)


def resolve(original: Callable[[Any], None], args: Any) -> None:
    algorithm = str(args.speculative_algorithm).upper()
    if not getattr(args, "_resolution_finished", False):
        if args.kv_cache_dtype != "auto":
            raise ValueError("DSPARK_CPU has no quantised KV cache. Leave --kv-cache-dtype at auto.")
        args.device = "cpu"
        args.dtype = "float32" if args.dtype == "auto" else args.dtype  # a 16-bit type runs too, but no faster
        args.disable_prefill_cuda_graph = True
        if cpu_captures_graphs():
            _few_graphs(args)
        else:
            usual = "fa3" if algorithm in STEPWISE else BACKEND  # SGLang has their drafts' attention only for GPUs
            args.attention_backend, args.disable_decode_cuda_graph = args.attention_backend or usual, True
        args.lora_backend = "torch_native"
        args.sleep_on_idle = True
        # The ranks meet in a file, since torch's TCP store listens on every interface.
        if args.dp_size == 1 and os.environ.get(_RENDEZVOUS, _RENDEZVOUS_PREFIX).startswith(_RENDEZVOUS_PREFIX):
            os.environ[_RENDEZVOUS] = _RENDEZVOUS_PREFIX + uuid.uuid4().hex
    elif "sglang.srt.managers.scheduler" in sys.modules:  # every process resolves the arguments that it is given
        from sglang_ext.cpu._worker import prepare_process

        prepare_process(lora=bool(args.enable_lora or args.lora_paths), algorithm=algorithm)
    original(args)


def _few_graphs(args: Any) -> None:
    """Capture runs the model three times for each size, which on a CPU takes seconds."""
    args.attention_backend = args.attention_backend or "fa3"
    if args.cuda_graph_bs_decode is None and args.cuda_graph_max_bs_decode is None:
        args.cuda_graph_max_bs_decode = _GRAPH_REQUESTS
    if args.max_running_requests is None:
        args.max_running_requests = max(_GRAPH_REQUESTS, *args.cuda_graph_bs_decode or [args.cuda_graph_max_bs_decode])


class _AsIfOnGpu:
    device = "cuda"

    def __init__(self, view: Any) -> None:
        self._view = view

    def __getattr__(self, name: str) -> Any:
        return getattr(self._view, name)


def as_if_on_gpu(original: Callable[[Any], None], server_args: Any) -> None:
    view = speculative_hook.resolving_view
    with swapped(speculative_hook, "resolving_view", lambda args: _AsIfOnGpu(view(args))):
        original(server_args)
