"""What the doctor says."""

from dataclasses import dataclass
from typing import Literal

from dspark_plugin.support import shortened

Severity = Literal["fault", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("fault", "warning", "note")
INCONCLUSIVE = "inconclusive"
_LONGEST_CAUSE = 10_000  # characters, enough for the end of an engine's log


@dataclass(frozen=True)
class Finding:
    severity: Severity
    check: str
    """One word for what was looked at."""
    cause: str
    fix: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "cause", shortened(self.cause, _LONGEST_CAUSE))  # it may quote any value of a file

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}."

    @classmethod
    def of_error(cls, check: str, error: Exception, otherwise: str) -> "Finding":
        """An error's last sentence is its fix. `otherwise` serves for one that has a single sentence."""
        cause, _, fix = str(error).rpartition(". ")
        return cls("fault", check, cause, fix) if cause else cls("fault", check, fix, otherwise)


def has_fault(findings: list[Finding]) -> bool:
    return any(finding.severity == "fault" for finding in findings)


def exit_status(findings: list[Finding]) -> int:
    """A check that was asked for and met nothing to test is no pass."""
    return 1 if has_fault(findings) else 2 * any(finding.check == INCONCLUSIVE for finding in findings)
