"""The servers that are compared. All but the last two are the stock engine."""

import json
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from dspark_plugin.commands._launch import EngineCommand
from dspark_plugin.commands.bench._rehearsal import Rehearsal
from dspark_plugin.commands.calibrate import calibrate
from dspark_plugin.commands.load import Traffic
from dspark_plugin.scheduler.confidence import save_calibration
from dspark_plugin.scheduler.cost import in_format
from dspark_plugin.support import InputError, write_object

CONTROL = "plain-control"
"""A second server of plain decoding. How far it is from the first shows what the method can resolve."""
CHAINS = "plugin-chains"
_OWN_NAMES = re.compile(rf"plain|{CONTROL}|plugin|{CHAINS}|stock(-.*)?")
_TOP_K = 512
_SAMPLED: dict[str, Any] = {
    "draft_sample_method": "probabilistic",
    "draft_temperature_scale": 0.8,
    "rejection_sample_method": "block",
}


@dataclass(frozen=True)
class Arm:
    name: str
    arguments: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    drafts: int | None = None
    """Verified in every round, where that is fixed."""
    context: int | None = None
    """The only one that it runs at, if it is tuned for one."""
    learns: bool = True
    """Or may, and so gets time to at each load."""
    flushed: bool = False
    """Its caches are emptied before each turn."""


def added(text: str) -> Arm:
    """From `NAME=[VARIABLE=VALUE ...] FLAGS`."""
    name, _, rest = (part.strip() for part in text.partition("="))
    try:
        words = shlex.split(rest)
    except ValueError as error:
        raise InputError(f"--arm {name}: {error}. Quote its flags as for a shell") from None
    if not (words and re.fullmatch(r"\w[\w.+-]*", name)):
        raise InputError(f"--arm {text!r} must be a name, then =, then the engine's flags")
    if _OWN_NAMES.fullmatch(name):
        raise InputError(f"--arm {name}: a built-in arm has that name. Choose another")
    variables = list(takewhile(lambda word: re.match(r"[A-Z_][A-Z0-9_]*=", word), words))
    return Arm(name, words[len(variables) :], dict(word.split("=", 1) for word in variables))


def fixed(launch: EngineCommand, length: int) -> Arm:
    name = "stock" if length == launch.block_size else f"stock-{length}"
    return Arm(name, launch.speculation(length), drafts=length, learns=False)


def tuned(launch: EngineCommand, length: int, *, samples: bool) -> list[Arm]:
    """The engine's flags that make a draft pass cheaper, or its drafts better where requests are sampled."""
    if launch.method != "dspark":
        return []
    if launch.engine == "sglang":  # it samples its drafts by default, and an H100 cannot run its 8-bit heads
        return []
    flags = {"topk": launch.speculation(length, dspark_draft_topk=_TOP_K)}
    flags |= {"sampled": launch.speculation(length, **_SAMPLED)} if samples else {}
    base = fixed(launch, length)
    return [replace(base, name=f"{base.name}-{name}", arguments=own) for name, own in flags.items()]


def adaptive(
    launch: EngineCommand, traffic: Traffic, context: int, rehearsal: Rehearsal | None, folder: Path
) -> list[Arm]:
    """The engine's own trimming, set up as well as an operator could for this very traffic."""
    cached = traffic.cached_length(context)
    if launch.engine == "vllm":
        flags = launch.speculation(launch.block_size, enable_adaptive_verification=True)
        env = {"VLLM_ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN": str(cached)}
        return [Arm("stock-adaptive", flags, env, context=context, learns=False)]
    if rehearsal is None:
        raise InputError("it needs a table of costs, and none can be measured where SGLang takes only whole blocks")
    table, sts = folder / f"table-{context}.json", folder / "sts.json"
    write_object(table, in_format(rehearsal.profile, "sglang-additive", context=cached, block_size=launch.block_size))
    flags = [*launch.speculation(launch.block_size), f"--speculative-dspark-sps-table-path={table}"]
    env = {"SGLANG_RAGGED_VERIFY_MODE": "compact"}
    estimator = Arm("stock-estimator", flags, env | {"SGLANG_DSPARK_USE_ONLINE_ESTIMATOR": "1"}, context=context)
    try:
        temperatures = calibrate(rehearsal.trace).calibrations["sts"]
    except InputError:  # too few rounds to fit to
        return [Arm("stock-adaptive", flags, env, context=context, learns=False), estimator]
    save_calibration(sts, temperatures, temperatures)
    with_sts = [*flags, f"--speculative-dspark-confidence-sts-path={sts}"]
    return [Arm("stock-adaptive", with_sts, env, context=context, learns=False), estimator]


def lookups(launch: EngineCommand, kinds: Collection[str], lengths: Sequence[int], *, repeats: bool) -> list[Arm]:
    """The engine's own drafts from earlier text. All slots are verified, so each takes even the briefest match.

    Some draft from earlier answers too. If a prompt `repeats`, that would flatter them, and they are made to forget.
    """
    if launch.engine == "sglang":
        flags = ["--speculative-algorithm=NGRAM", "--speculative-ngram-max-bfs-breadth=1"]  # one long chain
        return [
            Arm(
                f"stock-ngram-{n}",
                [*flags, f"--speculative-num-draft-tokens={n + 1}"],
                drafts=n,
                learns=False,
                flushed=repeats,
            )
            for n in lengths
            if "ngram" in kinds
        ]
    suffix: dict[str, object] = {"method": "suffix"} | ({"suffix_decoding_corpus_tokens": 0} if repeats else {})
    methods: dict[str, dict[str, object]] = {
        "ngram": {"method": "ngram_gpu", "prompt_lookup_min": 1, "prompt_lookup_max": 8},
        "suffix": suffix,
    }
    configs = {f"{kind}-{n}": (methods[kind], n) for kind in methods if kind in kinds for n in lengths}
    if "suffix" in kinds:
        configs["suffix-adaptive"] = suffix | {"enable_adaptive_verification": True}, max(lengths)
    return [
        Arm(f"stock-{name}", ["--speculative-config", json.dumps(config | {"num_speculative_tokens": n})], learns=False)
        for name, (config, n) in configs.items()
    ]


def chains(launch: EngineCommand) -> list[Arm]:
    """The plugin with no trees, where it would have any."""
    has_trees = launch.engine == "sglang" and launch.method in ("dspark", "dflash")
    return [replace(plugin(launch, tree=False), name=CHAINS)] * has_trees


def plugin(launch: EngineCommand, **options: object) -> Arm:
    if launch.method not in ("dspark", "copy"):  # any option opts such a launch in
        options = {"policy": "auto"} | options
    return Arm("plugin", launch.speculation(launch.block_size, options), {"DSPARK_PLUGIN": "on"})
