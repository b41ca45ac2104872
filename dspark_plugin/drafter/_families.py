"""Drafters whose layers only an engine defines. A test holds this list to each engine's registry."""

import re
from collections.abc import Mapping
from typing import Any

_IN_BOTH = {
    "DFlash2BeamDraftModel",
    "DFlash2DraftModel",
    "DFlashLagunaForCausalLM",
    "DSparkMiniMaxDraftModel",
    "MistralLarge4DSparkModel",
    "MuseGlimmerAssistantModel",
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
_ON_REQUEST = "Serve it so, with the plugin's option `policy` set to auto, and measure it with `dspark bench --method`"
_IN_VLLM = "Serve it so, without the plugin's options"
_OTHER_METHODS = {
    "eagle.?3|peagle": f"an EAGLE-3 head, which vLLM runs as method eagle3 and SGLang as EAGLE3. {_ON_REQUEST}",
    "eagle": "an EAGLE head, which vLLM runs as method eagle and SGLang as EAGLE. Serve it so",
    "mtp|nextn|assistant": f"an MTP head, which vLLM runs as method mtp and SGLang as NEXTN. {_ON_REQUEST}",
    "medusa": f"a Medusa head, which only vLLM runs, as method medusa. {_IN_VLLM}",
    "mlp.?speculator": f"an MLP speculator, which only vLLM runs, as method mlp_speculator. {_IN_VLLM}",
}
_MTP_LAYER_KEYS = "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"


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


def other_method(config: Mapping[str, Any]) -> str | None:
    """For a drafter of neither DSpark nor DFlash: what it is and how to serve it, to follow its name."""
    names = f"{architecture_of(config)} {config.get('model_type')} {config.get('speculators_model_type')}"
    if config.get("num_hidden_layers") == 1 and "draft_vocab_size" in config:  # the first ones pass for a Llama
        names += " eagle3"
    kinds = (kind for pattern, kind in _OTHER_METHODS.items() if re.search(pattern, names, re.IGNORECASE))
    return next((f"is {kind}" for kind in kinds), None)


def own_head(config: Mapping[str, Any]) -> str | None:
    """The same for a target that holds a drafter of its own."""
    places = config, config["text_config"] if isinstance(config.get("text_config"), Mapping) else {}
    if not any(place.get(key) for place in places for key in _MTP_LAYER_KEYS):
        return None
    return f"is a target with an MTP head of its own, which vLLM runs as method mtp and SGLang as NEXTN. {_ON_REQUEST}"
