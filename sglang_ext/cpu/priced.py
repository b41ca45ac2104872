"""SGLang's scheduler on the priced clock, in one process. `dspark bench --priced` runs this as a program."""

from array import array
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from prometheus_client import Counter

from dspark_plugin.priced import Link, Orders
from dspark_plugin.priced.metering import Meter, Pass, link_to_users, priced_program, wrap_method

_GRAPH_REQUESTS = 256
"""SGLang's default on an H100."""


def main() -> None:
    meter, flags = priced_program()
    scheduler = _scheduler(meter, flags)
    front_end = _FrontEnd(scheduler, link_to_users(meter))
    receiver, sender = scheduler.request_receiver, scheduler.ipc_channels.send_to_detokenizer
    type(receiver).recv_requests = lambda *_, **__: meter.unwatched()(front_end.requests)()
    sender.send_output = meter.unwatched()(front_end.take_output)
    scheduler.idle_sleeper = None
    with meter.watching():
        scheduler.run_event_loop()


def _scheduler(meter: Meter, flags: list[str]) -> Any:
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.srt.server_args import PortArgs, prepare_server_args
    from sglang.srt.utils import configure_logger

    from sglang_ext.cpu import _arguments

    args = prepare_server_args(["--random-seed=0", *flags])
    if max(args.tp_size, args.pp_size, args.dp_size) > 1:
        raise ValueError("The priced clock runs one rank. Leave out the flags for parallelism.")
    _arguments._GRAPH_REQUESTS = min(args.max_running_requests or _GRAPH_REQUESTS, _GRAPH_REQUESTS)
    configure_logger(args)
    args.resolve_once()
    args.check_server_args()

    from sglang.srt.managers import scheduler

    scheduler.publish(args, role="scheduler", ranks=scheduler.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))

    def capture_graphs(original: Callable[[Any], None], own: Any) -> None:
        _meter_the_models(meter, own)
        with meter.without_arithmetic():
            original(own)

    wrap_method(scheduler.Scheduler, "init_all_cuda_graphs", capture_graphs)
    return scheduler.Scheduler(args, PortArgs.init_new(args))


def _meter_the_models(meter: Meter, scheduler: Any) -> None:
    runner = scheduler.tp_worker.model_runner
    config, worker = runner.model_config, scheduler.draft_worker
    meter.operators.learn_sizes(hidden_size=config.hidden_size, vocab_size=config.vocab_size)
    meter.price_as(Pass.TARGET, runner.model.model, "forward", layers=config.num_hidden_layers)
    if scheduler.spec_algorithm.is_none() or scheduler.spec_algorithm.is_ngram():
        return
    if scheduler.spec_algorithm.is_eagle():
        drafter = worker.draft_worker.draft_runner.model
        meter.price_as(Pass.STEPWISE_DRAFTER, drafter.model, "forward")
        return
    if not (scheduler.spec_algorithm.is_dspark() or "draft_model" in vars(worker)):
        raise ValueError("The priced clock has no prices for a whole model as drafter. Run this arm without it.")
    if (drafter := worker.draft_model) is None:
        return
    own, table = drafter.config, getattr(getattr(drafter, "markov_head", None), "markov_w1", None)
    rank = 0 if table is None else table.embedding_dim
    meter.operators.learn_sizes(hidden_size=own.hidden_size, vocab_size=config.vocab_size, markov_rank=rank)
    meter.price_as(Pass.DRAFTER, drafter, "forward", layers=own.num_hidden_layers)
    meter.price_as(Pass.PROJECTION, drafter, "project_target_hidden")
    if hasattr(drafter, "write_target_hidden_kv"):
        meter.price_as(Pass.DRAFTER_KV, drafter, "write_target_hidden_kv")
    else:  # stock DFLASH
        meter.price_as(Pass.DRAFTER_KV, worker, "_append_target_hidden_to_draft_kv_by_loc")


class _FrontEnd:
    """In place of SGLang's tokenizer and detokenizer processes."""

    def __init__(self, scheduler: Any, link: Link) -> None:
        self._scheduler, self._link = scheduler, link
        names = "num_requests", "generation_tokens", "spec_verify_calls"
        self._counters = [Counter(f"sglang:{name}", "As SGLang's front end counts it.") for name in names]

    def requests(self) -> list[Any]:
        orders = self._link.orders()
        return self._messages(orders) if orders else []

    def _messages(self, orders: Orders) -> list[Any]:
        from sglang.srt.managers.io_struct import AbortReq, TokenizedGenerateReqInput
        from sglang.srt.sampling.sampling_params import SamplingParams

        if orders.flushes_caches:
            self._scheduler.draft_worker.clear_cache_pool()
        messages = [AbortReq(abort_all=True)] if orders.cancels_all else []
        for order in orders.requests:
            params = SamplingParams(
                temperature=order.temperature, max_new_tokens=order.max_tokens, ignore_eos=order.ignore_eos
            )
            params.normalize(self._scheduler.tokenizer)
            unused = dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob"))
            no_logprobs = {"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0}
            own = {"rid": order.id, "input_ids": array("q", order.prompt_ids), "cache_salt": order.cache_salt}
            messages += [TokenizedGenerateReqInput(**own, **unused, **no_logprobs, sampling_params=params, stream=True)]
        return messages

    def take_output(self, output: Any, *_: object) -> None:
        for row, (start, end) in enumerate(pairwise(getattr(output, "output_ids_offsets", ()))):
            ended = output.finished_reasons[row] is not None
            self._link.deliver(output.rids[row], output.output_ids_flat[start:end], ended=ended)
            if ended and output.spec_verify_ct:
                counts = 1, output.completion_tokens[row], output.spec_verify_ct[row]
                for counter, count in zip(self._counters, counts, strict=True):
                    counter.inc(count)


if __name__ == "__main__":
    main()
