"""vLLM's engine core on the priced clock, in one process. `dspark bench --priced` runs this as a program."""

import os
from collections.abc import Callable
from typing import Any

import torch

from dspark_plugin.priced import Link, Orders
from dspark_plugin.priced.metering import Meter, Pass, link_to_users, priced_program, wrap_method

_STEP_TOKENS = 8192
"""vLLM's default for a server on an H100."""


def main() -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_DISABLE_REQUEST_ID_RANDOMIZATION="1")
    meter, flags = priced_program()
    engine = _engine(meter, flags)
    # The rest of a step is the front end's work, which in a server has a process of its own.
    engine.engine_core.get_output = meter.watching()(engine.engine_core.get_output)
    link = link_to_users(meter)
    while True:
        if orders := link.orders():
            _carry_out(orders, engine)
        if engine.has_unfinished_requests():
            _step(engine, link)


def _engine(meter: Meter, flags: list[str]) -> Any:
    from vllm import EngineArgs, LLMEngine
    from vllm.config.compilation import CUDAGraphCaptureDefaults
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    args = EngineArgs.from_cli_args(parser.parse_args(["--model", *flags]))
    if max(args.tensor_parallel_size, args.pipeline_parallel_size, args.data_parallel_size) > 1:
        raise ValueError("The priced clock runs one rank. Leave out the flags for parallelism.")
    args.max_num_batched_tokens = args.max_num_batched_tokens or _STEP_TOKENS
    current_platform.pre_register_and_update()
    type(current_platform).get_cudagraph_capture_defaults = lambda *_: CUDAGraphCaptureDefaults()
    _meter_the_worker(meter)
    return LLMEngine.from_engine_args(args)


def _meter_the_worker(meter: Meter) -> None:
    from vllm_ext.cpu._worker import TorchCpuWorker

    def load_model(original: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
        original(worker, *args, **kwargs)
        torch.Event = torch.cpu.Event  # type: ignore[misc, assignment]
        torch.accelerator.synchronize = torch.cpu.synchronize
        _meter_the_models(meter, worker.model_runner)

    def warm_up(original: Callable[[Any], Any], worker: Any) -> Any:
        with meter.without_arithmetic():
            return original(worker)

    wrap_method(TorchCpuWorker, "load_model", load_model)
    wrap_method(TorchCpuWorker, "compile_or_warm_up_model", warm_up)


def _meter_the_models(meter: Meter, runner: Any) -> None:
    config, drafter = runner.model_config, runner.get_draft_model()
    meter.operators.learn_sizes(hidden_size=config.get_hidden_size(), vocab_size=config.get_vocab_size())
    meter.price_as(Pass.TARGET, runner.get_model(), "forward", layers=config.get_total_num_hidden_layers())
    if drafter is None:
        return
    if not hasattr(drafter, "precompute_and_store_context_kv"):
        if runner.speculative_config.method not in ("mtp", "eagle", "eagle3"):
            raise ValueError("The priced clock has no prices for a whole model as drafter. Run this arm without it.")
        meter.price_as(Pass.STEPWISE_DRAFTER, drafter, "forward")
        if hasattr(drafter, "combine_hidden_states"):
            meter.price_as(Pass.PROJECTION, drafter, "combine_hidden_states")
        return
    own = drafter.config
    rank = getattr(own, "markov_rank", 0)
    meter.operators.learn_sizes(hidden_size=own.hidden_size, vocab_size=config.get_vocab_size(), markov_rank=rank)
    meter.price_as(Pass.DRAFTER, drafter, "forward", layers=own.num_hidden_layers)
    meter.price_as(Pass.PROJECTION, drafter, "combine_hidden_states")
    meter.price_as(Pass.DRAFTER_KV, drafter, "precompute_and_store_context_kv")


def _carry_out(orders: Orders, engine: Any) -> None:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    if orders.cancels_all:
        engine.abort_request(list(engine.output_processor.request_states))
    for order in orders.requests:
        params = SamplingParams(
            temperature=order.temperature,
            max_tokens=order.max_tokens,
            ignore_eos=order.ignore_eos,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        engine.add_request(order.id, {"prompt_token_ids": order.prompt_ids, "cache_salt": order.cache_salt}, params)


def _step(engine: Any, link: Link) -> None:
    for output in engine.step():
        link.deliver(output.request_id, output.outputs[0].token_ids, ended=output.finished)


if __name__ == "__main__":
    main()
