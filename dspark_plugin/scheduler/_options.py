"""The plugin's options, defined once. Each engine's spelling derives from this object."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from dspark_plugin.support import InputError, describe

Policy = Literal["auto", "fixed", "cap-accept", "plain"]
# The last two read the current block's confidences, which the engines never have on the host in time.
REFERENCE_POLICIES = ("auto", "fixed", "cap-accept", "threshold", "early-stop")
STEERABLE = ("policy", "budget_fraction", "copy", "tree", "min_user_tokens_per_s", "max_p99_step_ms", "trace")
_SHORTEST_WINDOW = 16  # it must hold a block

warnings.filterwarnings("ignore", 'Field name "copy"')  # it hides a method that pydantic has deprecated


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    policy: Policy = Field(default="auto", description="What is verified: auto, fixed, cap-accept or plain.")
    budget_fraction: float = Field(
        default=1.0, gt=0, le=1, allow_inf_nan=False, description="Under fixed, the share of drafts that is verified."
    )
    copy: bool = Field(  # type: ignore[assignment]
        default=True, description="Under auto, also draft by copying from the request's own text: true or false."
    )
    tree: bool = Field(default=True, description="Under auto, verify trees of drafts where that pays: true or false.")
    shortlist: bool = Field(
        default=True, description="Under auto, draft from only the tokens in use where that pays: true or false."
    )
    profile: Path | None = Field(default=None, description="A cost profile to start from, ours or SGLang's.")
    calibration: Path | None = Field(default=None, description="A calibration to start from, ours or SGLang's.")
    learn: bool = Field(default=True, description="Learn costs and calibration from traffic: true or false.")
    min_user_tokens_per_s: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=False,
        description="Under auto, queue new requests while they would slow the running ones to below this.",
    )
    max_p99_step_ms: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=False,
        description="Under auto, decode plainly while over 1 in 100 steps that draft take longer than this.",
    )
    draft_window: Literal["auto", "off"] | int = Field(
        default="auto", description="The recent tokens that the drafter attends to: auto, off or a number."
    )
    trace: Path | None = Field(default=None, description="A file to record rounds in, for `plan` or `calibrate`.")
    control: bool = Field(default=False, description="Let `dspark set` change options while serving: true or false.")
    trace_folder: Path | None = Field(default=None, description="Under control, where `dspark set` may start a trace.")
    drafter_folder: Path | None = Field(
        default=None, description="Under control, where `dspark set` may take a drafter from."
    )

    @classmethod
    def parse(cls, values: object) -> Self:
        """Validate what the user typed. A `budget_fraction` with no policy selects `fixed`."""
        if not isinstance(values, Mapping):
            raise InputError(f'expected an object such as {{"policy": "auto"}}, got {values!r}')
        if "budget_fraction" in values:
            values = {"policy": "fixed", **values}
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(describe(error, cls.model_fields)) from None

    def steered(self, changes: object) -> Self:
        """An option that is not named keeps its value, even while the policy has no use for it."""
        if not isinstance(changes, Mapping):
            return self.parse(changes)
        if fixed := sorted(changes.keys() & type(self).model_fields.keys() - {*STEERABLE}):
            raise InputError(f"{fixed[0]!r} needs a restart. A running server takes {', '.join(STEERABLE)}")
        given = self.parse(changes if "budget_fraction" in changes else {"policy": self.policy, **changes})
        return self.model_copy(update={name: getattr(given, name) for name in given.model_fields_set})

    def require_no_drafter_needed(self) -> None:
        """For a launch that only copies."""
        needing = {
            f"policy {self.policy!r}": self.policy in ("fixed", "cap-accept"),
            "'copy' false": not self.copy,
            "'max_p99_step_ms'": self.max_p99_step_ms,
            "'trace'": self.trace,
            "'drafter_folder'": self.drafter_folder,
            "'draft_window'": self.draft_window not in ("auto", "off"),
        }
        if unmet := next((name for name, is_asked in needing.items() if is_asked), None):
            raise InputError(f"{unmet} is for a drafter, and this launch only copies. Leave it out")

    @property
    def may_copy(self) -> bool:
        """At some time while the server runs."""
        return self.copies or self.control

    @property
    def may_branch(self) -> bool:
        """Whether trees may be verified, at some time while the server runs."""
        return (self.tree and self.policy == "auto") or self.control

    @property
    def may_choose(self) -> bool:
        """Whether the controller may choose its own steps, at some time while the server runs."""
        return self.policy == "auto" or self.control

    @property
    def never_drafts(self) -> bool:
        return self.policy == "plain" and not self.control

    @property
    def copies(self) -> bool:
        return self.copy and self.policy == "auto"

    @field_validator("budget_fraction", "min_user_tokens_per_s", "max_p99_step_ms", mode="before")
    @classmethod
    def _not_a_boolean(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("Input should be a number")
        return value

    @field_validator("draft_window", mode="before")
    @classmethod
    def _a_word_or_a_length(cls, value: Any) -> Any:
        if (text := str(value).strip().lower()) in ("auto", "off"):
            return text
        if not (text.isdecimal() and _SHORTEST_WINDOW <= int(text) < 2**31):
            raise ValueError(f"Input should be 'auto', 'off' or a number of tokens, at least {_SHORTEST_WINDOW}")
        return int(text)

    @model_validator(mode="after")
    def _options_fit_the_policy(self) -> Self:
        if "budget_fraction" in self.model_fields_set and self.policy != "fixed":
            raise ValueError(
                f"'budget_fraction' has no effect under policy {self.policy!r}: "
                "set 'policy' to 'fixed', or leave the fraction out"
            )
        for name in ("min_user_tokens_per_s", "max_p99_step_ms", "copy", "tree", "shortlist"):
            if name in self.model_fields_set and getattr(self, name) and self.policy != "auto":
                raise ValueError(f"{name!r} needs policy 'auto', not {self.policy!r}: change one of the two")
        if self.trace_folder and not self.control:
            raise ValueError("'trace_folder' is for `dspark set`: set 'control' to true, or name a file in 'trace'")
        if self.drafter_folder and not self.control:
            raise ValueError("'drafter_folder' is for `dspark set`: set 'control' to true, or leave the folder out")
        return self
