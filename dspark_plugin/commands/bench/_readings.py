"""What a server can tell of itself: its drafts and its memory."""

import re
from collections import Counter
from contextlib import suppress

import psutil

from dspark_plugin.support.servers import EngineServer, counters_of

_MILLISECONDS = {"busy_ms": "dspark_busy_seconds_total", "plain_ms": "dspark_estimated_plain_seconds_total"}


def drafts_so_far(server: EngineServer, fixed_length: int | None) -> Counter[str]:
    """`rounds`, and the drafts that were `verified` and `accepted` in them. The plugin adds its estimate's times."""
    samples = server.metrics()
    count = counters_of(samples)
    if rounds := count["dspark_rounds_total"]:
        verified, accepted = count["dspark_verified_tokens_total"], count["dspark_accepted_tokens_total"]
    elif rounds := count["vllm:spec_decode_num_drafts_total"]:
        verified = (
            count["vllm:spec_decode_num_verified_tokens_total"] or count["vllm:spec_decode_num_draft_tokens_total"]
        )
        accepted = count["vllm:spec_decode_num_accepted_tokens_total"]
    elif rounds := count["sglang:spec_verify_calls_total"]:
        # SGLang counts no drafts. Each request's first token is its prefill's, and each round has one of its own.
        accepted = count["sglang:generation_tokens_total"] - count["sglang:num_requests_total"] - rounds
        verified = rounds * (fixed_length or 0)
    else:
        return Counter()
    times = {
        name: round(1000 * sum(sample.value for sample in samples if sample.name == metric))
        for name, metric in _MILLISECONDS.items()
    }
    return Counter(rounds=rounds, verified=verified, accepted=accepted, **times)


def host_bytes(server: EngineServer) -> int:
    """Of all its processes, less what they share with others."""
    total = 0
    for process in (first := psutil.Process(server.pid), *first.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().uss
    return total


def kv_tokens(server: EngineServer) -> int | None:
    """An engine fills its share of a GPU in any case. What a drafter takes shows as less room for the KV cache."""
    found = re.search(r"KV cache size: ([\d,]+) tokens|max_total_num_tokens=(\d+)", server.log())
    return int((found[1] or found[2]).replace(",", "")) if found else None


def refusal(error: Exception) -> str:
    """The first cause in the end of a log."""
    causes = re.findall(r"(?:Value error,|Error:|error:) (?!\d+ validation)(.{1,300})", str(error))
    return causes[0].split(" [type=")[0] if causes else str(error).splitlines()[0]
