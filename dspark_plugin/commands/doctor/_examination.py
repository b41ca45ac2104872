"""`dspark doctor`: every check that its arguments allow, the cheap ones first."""

import importlib.util
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dspark_plugin.commands.doctor._engines import check_engines
from dspark_plugin.commands.doctor._tables import check_calibration, check_cost_table
from dspark_plugin.commands.doctor._tokenizers import check_tokenizers
from dspark_plugin.drafter import (
    INCONCLUSIVE,
    SEVERITIES,
    Checkpoint,
    Config,
    Description,
    Finding,
    LeftToEngine,
    Severity,
    check_configs,
    check_length_limit,
    check_target,
    describe_config,
    dialect_of,
    engine_family,
    has_fault,
    other_method,
    other_rope_keys,
    own_head,
    text_config,
    token_ids,
)
from dspark_plugin.support import InputError, read_object
from dspark_plugin.support.prompts import Prompt, read_prompts
from dspark_plugin.support.reports import progress

if TYPE_CHECKING:
    from dspark_plugin.commands.doctor._diagnosis import Acceptance


@dataclass(kw_only=True)
class Examination:
    target: Checkpoint | None = None
    drafter: Checkpoint | None = None
    sps: Path | None = None
    sts: Path | None = None
    prompts: Path | None = None
    context: Sequence[int] = ()
    static: str = ""
    """The flag, if any, that keeps models from being fetched and run here."""
    dtype: str | None = None
    block_size: int | None = None

    findings: list[Finding] = field(default_factory=list, init=False)
    description: Description | None = field(default=None, init=False)
    acceptance: "Acceptance | None" = field(default=None, init=False)

    def run(self) -> None:
        if not (self.target or self.drafter or self.sps or self.sts or self.prompts):
            self.findings += check_engines()
        prompts = read_prompts(self.prompts) if self.prompts else []
        if self.prompts:
            progress(f"{self.prompts} holds {len(prompts)} prompts")
        target = self._target_config(self.target) if self.target else {}
        if not self.drafter and dialect_of(target) == "deepseek-v4":  # it holds its own
            self.drafter = self.target
        config = self.drafter.settled(self._config(self.drafter), fetch=not self.static) if self.drafter else {}
        if self.drafter:
            self.findings += self._describe(config, self.drafter)
        elif self.target and (head := own_head(target)):
            self.findings.append(_of_another_method("note", "drafter", f"{self.target.name} {head}"))
        if self.sps:
            self.findings += check_cost_table(self.sps)
        if self.sts:
            trained = self.description and self.description.block_size
            self.findings += check_calibration(self.sts, self.block_size or trained or None)
        if self.drafter and (description := self.description):
            self.findings += check_configs(description, config, target, dtype=self.dtype, block_size=self.block_size)
            self.findings += check_length_limit(description, target)
            if self.target:
                self.findings += check_tokenizers(self.drafter, self.target, description.mask_token_id)
                self.findings += check_target(description, self.target.folder)
            self.findings += self._with_weights(self.drafter, description, config, prompts)
            if self.acceptance is None and (theta := other_rope_keys(description, target).get("rope_theta")):
                cause = (
                    f"The drafter's 'rope_theta' is not the target's, which is {theta:.10g}. Trainers usually copy it"
                )
                self.findings.append(Finding("note", "rope", cause, "Measure it with both models' weights, to tell"))
        self.findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))

    def _left_to_engines(self, what: str) -> Finding:
        cause = (
            f"{what}, so its config, tensors and acceptance were not checked. The engine loads and runs it as it would "
            "without the plugin. Under method dspark the plugin then schedules it, and under dflash only on request"
        )
        if self.static == "--serve":
            return Finding("note", "skipped", cause, "Go by the drills, which run it in the engine")
        return Finding("warning", INCONCLUSIVE, cause, "Add --serve and --block-size, to test it in that engine")

    def _config(self, model: Checkpoint) -> dict[str, Any]:
        config = read_object(path := model.config_path())
        if json.detect_encoding(path.read_bytes()) != "utf-8":
            progress(f"{path} is read here, but an engine needs it saved as UTF-8 with no byte-order mark")
        return config

    def _target_config(self, target: Checkpoint) -> Config:
        config = text_config(self._config(target))
        if dialect_of(config) != "deepseek-v4" and (
            dialect_of(config) or engine_family(config) or other_method(config)
        ):
            raise InputError(f"{target.name} is a drafter. Give it as --drafter")
        if "num_hidden_layers" not in config and "model_type" not in config:
            raise InputError(f"{target.name} is not a language model's config: it has no 'model_type'")
        stops = token_ids(config, "eos_token_id")
        with suppress(InputError):
            if path := target.find("generation_config.json"):
                stops |= token_ids(read_object(path), "eos_token_id")
        return {**config, "eos_token_id": sorted(stops)}

    def _describe(self, config: Config, drafter: Checkpoint) -> Iterator[Finding]:
        if not dialect_of(config) and (family := engine_family(config)):
            yield self._left_to_engines(f"{drafter.name} {family}")
            return
        if not dialect_of(config) and (kind := other_method(config)):
            yield _of_another_method("warning", INCONCLUSIVE, f"{drafter.name} was not checked, because it {kind}")
            return
        try:
            self.description = describe_config(config, path := drafter.config_path())
        except LeftToEngine as error:
            yield self._left_to_engines(str(error))
        except InputError as error:
            if dialect_of(config) is None:
                raise
            yield Finding.of_error("config", error, "Correct that key, from the config that its trainer wrote")
            with suppress(InputError):  # flattened by hand, perhaps; speculators' own key is the one that counts
                self.description = describe_config({**config, "target_layer_ids": None}, path)

    def _with_weights(
        self, drafter: Checkpoint, description: Description, config: Config, prompts: Sequence[Prompt]
    ) -> Iterator[Finding]:
        def not_checked(what: str, why: str, fix: str) -> Finding:
            return Finding("note", "skipped", f"{what} not checked, because {why}", fix)

        both, watch = "Tensors and acceptance were", "Serve it, and watch dspark_alarm and acceptance by position"
        if description.backbone is None:
            yield not_checked(both, "only the engines can run DeepSeek-V4's drafter", watch)
        elif self.static and not drafter.is_local:
            yield not_checked(both, f"{self.static} fetches no weights for that", f"Run it without {self.static}")
        elif not drafter.has_weights():
            yield not_checked(both, f"{drafter.name} has no weights in safetensors", "Give the whole checkpoint")
        elif not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            yield not_checked(both, "they need torch and Transformers", "Install an engine, or the `train` extra")
        else:
            from dspark_plugin.commands.doctor._weights import check_weights

            flaws, quantised = check_weights(
                description, drafter, may_be_quantised=bool(config.get("quantization_config"))
            )
            yield from flaws
            if quantised:
                yield not_checked("Its quantised layers and acceptance were", "only the engines can run those", watch)
                return
            if config.get("quantization_config") and not flaws:
                cause = (
                    "The drafter's config has a 'quantization_config', as if copied from its target, but its tensors "
                    "are plain floats. An engine may refuse them, or read them as quantised"
                )
                yield Finding("warning", "quantisation", cause, "Remove that key from its config.json")
            if not self.target or (self.target.is_local and not _has_any_weights(self.target)):
                yield not_checked("Acceptance was", "it needs the target's weights", "Give --target, with its weights")
            elif self.static:
                yield not_checked("Acceptance was", f"{self.static} leaves that out", f"Run it without {self.static}")
            elif not (flaws or has_fault([each for each in self.findings if each.check in ("sizes", "config")])):
                yield from self._measure(self.target, drafter, description, prompts)

    def _measure(
        self, name: Checkpoint, checkpoint: Checkpoint, description: Description, prompts: Sequence[Prompt]
    ) -> Iterator[Finding]:
        from dspark_plugin.commands.doctor._acceptance import measure
        from dspark_plugin.commands.doctor._answers import answered
        from dspark_plugin.commands.doctor._contexts import judge_contexts, measure_contexts
        from dspark_plugin.commands.doctor._diagnosis import diagnose, summarise
        from dspark_plugin.commands.doctor._variants import AS_GIVEN, other_mask, variants_of
        from dspark_plugin.commands.doctor._weights import check_embedding
        from dspark_plugin.decoding import Target
        from dspark_plugin.drafter.model import load_drafter
        from dspark_plugin.scheduler.confidence import load_calibration, read_calibration

        target = Target(name.folder, dtype=self.dtype or "auto")
        drafter = load_drafter(checkpoint, target.model, "off")
        yield from check_embedding(drafter, target.model)
        if not (texts := answered(target, prompts)):
            yield Finding("warning", INCONCLUSIVE, "The target ends every answer at once", "Give other --prompts")
            return
        variants = variants_of(description, target.config) | other_mask(target, drafter, texts)
        progress(f"Drafting from every token of its answers, under {len(variants)} configs")
        measured = measure(target, drafter, texts, variants)
        sts = None if has_fault([each for each in self.findings if each.check == "calibration"]) else self.sts
        if sts and (positions := len(read_calibration(sts).scale)) < description.block_size:
            cause = f"{sts} covers {positions} of the {description.block_size} positions measured, so it is left out"
            yield Finding("note", "calibration", cause, "Read the predicted survival as the head's own")
            sts = None
        contexts = measure_contexts(target, drafter, texts, measured[AS_GIVEN], self.context)
        self.acceptance = summarise(measured, load_calibration(sts, description.block_size), contexts)
        yield from judge_contexts(contexts, description)
        dtype = str(target.model.dtype).removeprefix("torch.")
        suspects = {each.check for each in self.findings if each.severity != "note"} & {"taps", "mask token"}
        yield from diagnose(self.acceptance, measured, variants, dtype, suspects=suspects)


def _of_another_method(severity: Severity, check: str, sentences: str) -> Finding:
    cause, _, fix = sentences.rpartition(". ")
    return Finding(severity, check, cause, fix)


def _has_any_weights(target: Checkpoint) -> bool:
    return target.has_weights() or any(Path(target.folder).glob("pytorch_model*.bin"))
