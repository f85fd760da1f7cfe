"""What `verify` raises: a refusal, or an argument that it cannot read."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass


class InputError(ValueError):
    """An argument could not be read. That is no verdict on the evidence."""

    __module__ = "nested_svsm"

    argument: str
    """Which, such as `evidence` or `trust_roots[1]`."""
    reason: str

    def __init__(self, argument: str, reason: str) -> None:
        super().__init__(argument, reason)
        self.argument = argument
        self.reason = reason

    def __str__(self) -> str:
        return f"cannot read {self.argument}: {self.reason}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """A check that failed. Match on `code`: the wording of the rest may change."""

    code: str
    level: int
    """From 0 at the hardware."""
    message: str
    expected: str
    found: str
    remedy: str | None
    """What to add, if something was never asked for or never allowed."""

    def __str__(self) -> str:
        lines = [
            f"level {self.level}: {self.message} [{self.code}]",
            f"  expected: {self.expected}",
            f"  found:    {self.found}",
        ]
        if self.remedy is not None:
            lines.append(f"  to pass:  {self.remedy}")
        return "\n".join(lines)


class Refused(Exception):
    """The evidence is not authentic, or does not meet the policy."""

    __module__ = "nested_svsm"

    failures: tuple[Failure, ...]
    """Every check that failed, in the order of the levels."""
    codes: tuple[str, ...]
    """The code of each failure, in the same order."""
    is_authentic: bool
    """Whether every signature held, so that only the policy stood in the way."""

    def __init__(self, failures: Iterable[Failure], is_authentic: bool) -> None:
        self.failures = tuple(failures)
        self.codes = tuple(failure.code for failure in self.failures)
        self.is_authentic = is_authentic
        super().__init__(self.failures, is_authentic)

    def __str__(self) -> str:
        if self.is_authentic:
            verdict = "the evidence is authentic, but that alone is not enough"
        else:
            verdict = "the evidence is not shown to be authentic"
        return "\n".join([verdict, *map(str, self.failures)])


def read_refusal(text: str) -> Refused:
    """From the JSON of `nsvsm attest verify --json`."""
    document = json.loads(text)
    failures = (
        Failure(
            code=failure["check"],
            level=failure["link"],
            message=failure["message"],
            expected=failure["expected"],
            found=failure["found"],
            remedy=failure["remedy"] and _with_keywords(failure["remedy"]),
        )
        for failure in document["failures"]
    )
    return Refused(failures, document["authentic"])


def _with_keywords(remedy: str) -> str:
    """Turns the command's options, which the library names, into our arguments."""

    def keyword(option: re.Match[str]) -> str:
        name = option["name"].replace("-", "_").replace("trust_root", "trust_roots")
        is_waiver = name.startswith(("any_", "allow_"))
        return f"{name}={option['number'] or ('True' if is_waiver else '...')}"

    return re.sub(r"--(?P<name>[a-z-]+)( [A-Z]+\b| (?P<number>\d+))?", keyword, remedy)
