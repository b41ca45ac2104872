"""Loaded by each process of a server under soak. On request, it notes the memory that the plugin's code holds."""

import os
import threading
import time
import tracemalloc
from pathlib import Path

_OURS = [tracemalloc.Filter(True, f"*/{name}/*") for name in ("dspark_plugin", "vllm_ext", "sglang_ext")]


def _answer_requests(folder: Path) -> None:
    """Tracing starts at the first request, so that imports are left out."""
    for request in map(str, range(1000)):
        while not (folder / request).is_dir():
            time.sleep(0.5)
        tracemalloc.start()
        traces = tracemalloc.take_snapshot().filter_traces(_OURS).traces
        (folder / request / str(os.getpid())).write_text(str(sum(trace.size for trace in traces)))


def _start() -> None:
    threading.Thread(target=_answer_requests, args=[Path(os.environ["SOAK_READINGS"])], daemon=True).start()


_start()
os.register_at_fork(after_in_child=_start)
