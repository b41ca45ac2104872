"""Drafters whose layers only an engine defines. A test holds this list to each engine's registry."""

from collections.abc import Mapping
from typing import Any

_IN_BOTH = {
    "DFlash2BeamDraftModel",
    "DFlash2DraftModel",
    "DFlashLagunaForCausalLM",
    "DSparkMiniMaxDraftModel",
    "MistralLarge4DSparkModel",
}
ENGINE_FAMILIES = {
    "vLLM": _IN_BOTH
    | {
        "CohereDSparkModel",
        "DFlash2RicursiveDraftModel",
        "DFlashMuseGlimmerAssistantModel",
        "DFlashQwen3XPressModel",
        "DSparkV41DraftModel",
        "Inkling2DSparkModel",
        "K3DSparkModel",
        "MuseSparkDSparkModel",
        "Qwen3OmniDSparkModel",
    },
    "SGLang": _IN_BOTH
    | {
        "DFlash2DominoDraftModel",
        "DeepseekV4ForCausalLMDSpark",
        "Ernie5_5_MoeForCausalLMDSpark",
        "GigaChat4DFlash2DraftModel",
        "Lfm2DSparkDraftModel",
        "LingDSparkModel",
        "LingV3ForCausalLMDSparkMLA",
        "MiniMaxDFlash2DraftModel",
    },
}


def architecture_of(config: Mapping[str, Any]) -> str:
    architectures = config.get("architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else ""


def engine_family(config: Mapping[str, Any]) -> str | None:
    """For a drafter that is not of our own definition: what it is and who can run it, to follow its name."""
    name = architecture_of(config)
    if engines := [engine for engine, names in ENGINE_FAMILIES.items() if name in names]:
        return f"is a {name} drafter, which only {' and '.join(engines)} can run"
    if "dspark" in name.lower() or "dflash" in name.lower():
        return f"is a {name:.80} drafter, which is newer than the vLLM and SGLang that dspark-plugin knows"
    return None
