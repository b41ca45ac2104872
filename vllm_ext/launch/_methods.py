"""Which of vLLM's speculative methods the plugin schedules."""

from typing import Any

from dspark_plugin.support import InputError
from vllm_ext._names import COPY_METHOD

_ON_REQUEST = ("dflash", "mtp", "eagle", "eagle3")
"""These are left alone unless the launch gives `speculator_options`."""


def is_ours(spec: Any, typed: dict[str, Any]) -> bool:
    has_opted_in = typed.get("speculator_options") is not None and spec.custom_method is None
    return (
        typed.get("method") == COPY_METHOD or spec.method == "dspark" or (has_opted_in and spec.method in _ON_REQUEST)
    )


def as_ngram(config: dict[str, Any], args: Any) -> dict[str, Any]:
    """To vLLM, copies alone are its n-gram method, which also loads no model. The number of drafts is settled later."""
    if config.get("model") or args.spec_model:
        raise InputError(f"method {COPY_METHOD!r} takes no model. Leave that out, or name the method of that drafter")
    if tuned := sorted(config.keys() & {"prompt_lookup_min", "prompt_lookup_max"}):
        raise InputError(f"method {COPY_METHOD!r} learns which matches to trust, so leave {tuned[0]!r} out")
    return ({} if args.spec_tokens else {"num_speculative_tokens": 1}) | config | {"method": "ngram"}
