"""Loaded by the worker of a test server. Once its graphs are captured, it rebinds the positions that they read."""

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_capture_model = GPUModelRunner.capture_model


def capture_and_rebind(runner, **options):
    size = _capture_model(runner, **options)
    if runner.speculator is not None:
        runner.input_buffers.positions = runner.input_buffers.positions.clone()
    return size


GPUModelRunner.capture_model = capture_and_rebind


class Stale:
    """vLLM wants a class to mix into its worker."""
