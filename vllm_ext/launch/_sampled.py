"""Defaults for sampled traffic. vLLM's own draft greedily, even for a request that samples."""

from typing import Any

# Each is exact, under trimming too, and measured to have more drafts accepted. A drafter's law is flatter than its
# target's, above all once top-k or top-p have cut that, so it is sharpened.
_DRAFTING = {"draft_sample_method": "probabilistic", "draft_temperature_scale": 0.8}
_REJECTION = {"rejection_sample_method": "block"}


def defaults(spec: Any, typed: dict[str, Any], args: Any) -> dict[str, Any]:
    """Those that the user's own settings leave open."""
    ordinary = hasattr(spec, "dspark_description") and not spec.use_local_argmax_reduction
    if not ordinary or getattr(args, "watermark_config", None) or typed.keys() & _DRAFTING.keys():
        return {}
    drafting = {key: value for key, value in _DRAFTING.items() if hasattr(spec, key)}  # vLLM 0.35 has no scale
    if "rejection_sample_method" not in typed:
        return drafting | _REJECTION
    return drafting if spec.rejection_sample_method in ("standard", "block") else {}
