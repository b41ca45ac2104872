"""Imported once, by the process that every test server is forked from. It saves each of them half a minute."""

import gc
import importlib
import os

os.environ["DSPARK_CPU"] = "graphs"
os.environ.pop("DSPARK_PLUGIN", None)

# As at any launch, the plugins load before the rest of SGLang.
importlib.import_module("sglang.srt.plugins").load_plugins()
for module in ("entrypoints.http_server", "speculative.dspark_components.dspark_worker_v2", "models.registry"):
    importlib.import_module(f"sglang.srt.{module}")
importlib.import_module("dspark_plugin.runtime.starting")
importlib.import_module("dspark_plugin.drafter.model._loading")
gc.freeze()
gc.unfreeze = lambda: None  # after each capture SGLang would search all of that, for a second
