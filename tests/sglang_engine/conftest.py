"""These tests run real SGLang servers on the CPU back end."""

import importlib.util

if importlib.util.find_spec("sglang") is None:
    collect_ignore_glob = ["*"]
