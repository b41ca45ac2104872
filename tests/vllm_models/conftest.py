"""vLLM with other targets and drafters than a dense model and DSpark."""

import importlib.util

from tests.vllm_engine.conftest import plugin_log  # noqa: F401

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["*"]
