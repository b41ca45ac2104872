"""SGLang with other targets and drafters than a dense model and DSpark."""

import importlib.util

if importlib.util.find_spec("sglang") is None:
    collect_ignore_glob = ["*"]
