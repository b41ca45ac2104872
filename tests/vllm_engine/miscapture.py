"""Faults that only the replays of one width have."""

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def wrong_positions(buffers, width):
    return buffers.positions, buffers.positions + 1


def stale_mask(buffers, width):
    """Attention is told the lengths of a step ago."""
    return buffers.seq_lens, torch.where(buffers.seq_lens > 2 * width, buffers.seq_lens - width, buffers.seq_lens)


def raises(buffers, width):
    raise RuntimeError("no kernel image")


def with_faults(by_width):
    """For `GPUModelRunner.prepare_inputs`. A replay meets the fault of its batch's longest request."""
    prepare_inputs = GPUModelRunner.prepare_inputs

    def prepare(runner, step, *rest):
        manager, width = runner.cudagraph_manager, max(step.num_scheduled_tokens.values())

        def replay(graph):
            buffer, wrong = by_width[width](runner.input_buffers, width)
            right = buffer.clone()
            buffer.copy_(wrong)
            output = type(manager).run_fullgraph(manager, graph)
            buffer.copy_(right)
            return output

        vars(manager).pop("run_fullgraph", None)
        if width in by_width and hasattr(runner, "dspark"):
            manager.run_fullgraph = replay
        return prepare_inputs(runner, step, *rest)

    return prepare
