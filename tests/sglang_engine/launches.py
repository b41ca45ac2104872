"""A program that tries launches on one declared GPU: `python -m tests.sglang_engine.launches DEVICE`.

Each line of its input names a folder that holds launch.json. It leaves cell.json and a log there, and echoes the line.
"""

import gc
import json
import multiprocessing
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from unittest import mock

from dspark_plugin.runtime.monitoring import StartCheck
from tests.matrix import DEVICES
from tests.sglang_engine.declared_gpu import OnTheHost, declare

# Each is passed when that method of the scheduler returns.
_STAGES = {
    "maybe_init_draft_worker": "models",
    "init_memory_pools": "memory",
    "init_all_attention_backends": "attention",
    "init_all_cuda_graphs": "graphs",
}


def _start(flags, found):
    """Returns the scheduler."""
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import PortArgs, prepare_server_args
    from sglang.srt.speculative.ragged_verify import ragged_verify_compact_enabled

    from sglang_ext.launch._modes import uses_graphs

    def passing(method, stage):
        return lambda scheduler: (method(scheduler), found.update(stage=stage))

    for name, stage in _STAGES.items():
        setattr(Scheduler, name, passing(getattr(Scheduler, name), stage))
    args = prepare_server_args(flags)
    ports = PortArgs.init_new(prepare_server_args(flags[:1]))  # files, where some set-ups would open ports
    args.resolve_once()
    args.check_server_args()
    found["stage"] = "arguments"
    publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    scheduler = Scheduler(args, ports)
    runner = scheduler.tp_worker.model_runner
    widths = getattr(runner, "dspark", {})
    runners = [runner.decode_cuda_graph_runner, *(width.graphs for width in widths.values())]
    found.update(
        stage="started",
        back_end=runner.attn_backend.prefill_attention_backend_str,
        mode="ragged" if ragged_verify_compact_enabled() else "one length" if widths else "whole blocks",
        graphs=sum(len(each.backend._graphs) for each in runners) if uses_graphs() else 0,
    )
    return scheduler


def _try(folder):
    launch, found = json.loads((folder / "launch.json").read_text()), {"stage": "nothing"}
    os.environ.update(launch["env"])
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        with OnTheHost():
            scheduler = _start(launch["flags"], found)
            if launch["then"]:
                pkgutil.resolve_name(launch["then"])(scheduler)
                found["stage"] = "examined"
    except Exception:
        traceback.print_exc()
    (folder / "cell.json").write_text(json.dumps(found))
    sys.stderr.flush()
    os._exit(0)  # a scheduler leaves threads behind


def _leave_out_what_computes():
    """Each graph's batch and attention metadata are still made."""
    from sglang.kernels.jit.utils import load_jit
    from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend

    FullCudaGraphBackend.capture_one = lambda backend, key, *args, **kwargs: backend._graphs.update({key: None})
    for module in list(sys.modules.values()):
        if vars(module).get("load_jit") is load_jit:
            module.load_jit = lambda *args, **kwargs: mock.MagicMock()
    for name in (
        "sglang.srt.model_executor.runner.base_runner.BaseRunner.warmup",
        "sglang.srt.model_executor.runner.decode_cuda_graph_runner.maybe_flashinfer_autotune_speculative_draft",
        "sglang.srt.model_executor.runner.decode_cuda_graph_runner.DecodeCudaGraphRunner._precapture_metadata_glue",
        "sglang.srt.models.deepseek_v4.DeepseekV4ForCausalLM._prewarm_mhc_kernels",
        "sglang.kernels.ops.quantization.fp8_kernel.sgl_per_tensor_quant_fp8",
        "sglang.srt.layers.quantization.fp8.requant_block_scale_ue8m0_for_deepgemm",
        "sglang.srt.layers.quantization.unquant.UnquantizedFusedMoEMethod._apply_trtllm_bf16_block_layout",
        "sglang.srt.distributed.device_communicators.pynccl.PyNcclCommunicator",
        "sglang.srt.distributed.device_communicators.custom_all_reduce.dispatch_custom_allreduce",
    ):
        mock.patch(name).start()
    mock.patch("sglang_ext.scheduler._start.check_steps", return_value=StartCheck(not_run="nothing computes")).start()
    no_nvlink = "sglang.srt.distributed.device_communicators.custom_all_reduce_v2.is_one_nvlink_clique"
    mock.patch(no_nvlink, return_value=False).start()


def main(device):
    declare(DEVICES[device])
    from sglang.srt.plugins import load_plugins

    load_plugins()
    with OnTheHost():
        for module in ("managers.scheduler", "speculative.dspark_components.dspark_worker_v2", "models.registry"):
            __import__(f"sglang.srt.{module}")
        _leave_out_what_computes()
    gc.freeze()
    gc.unfreeze = lambda: None  # after each capture SGLang would search all that was imported, for a second
    for line in sys.stdin:
        process = multiprocessing.get_context("fork").Process(target=_try, args=(Path(line.strip()),))
        process.start()
        process.join()
        print(line, end="", flush=True)
    os._exit(0)  # Triton would list its objects as leaks


if __name__ == "__main__":
    main(sys.argv[1])
