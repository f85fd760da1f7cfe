"""Evidence that is authentic and meets a policy."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, overload

from ._boot import Boot, read_boot
from ._container import Container, read_container
from ._level import Level, read_levels
from ._native import Verdict


@dataclass(frozen=True)
class _Written:
    """Takes the place of the compiled module's verdict in a pickle."""

    json: str
    text: str

    def to_json(self) -> str:
        return self.json

    def to_text(self) -> str:
        return self.text


@dataclass(frozen=True, eq=False)
class Verified(Sequence[Level]):
    """The verified levels, from the hardware down. There is at least one.

    Only `verify` makes it. It prints as `nsvsm attest verify` does.
    """

    levels: tuple[Level, ...]
    product: str
    """The processor, such as `milan`."""
    is_amd_rooted: bool
    """Whether the root is one of AMD's, and none of `trust_roots`."""
    note_codes: tuple[str, ...]
    """What was not checked, and what such evidence cannot prove."""
    _verdict: Verdict | _Written = field(repr=False)

    @property
    def leaf(self) -> Level:
        """The attested guest: the last level."""
        return self.levels[-1]

    @property
    def root(self) -> Literal["amd", "test", "named"]:
        """`test` is the emulator's root, and `named` any other of `trust_roots`."""
        if self.is_amd_rooted:
            return "amd"
        return "test" if self._document["root"] == "test" else "named"

    @property
    def is_emulated(self) -> bool:
        """Whether the root is the emulator's, which keeps nothing confidential."""
        return self.root == "test"

    @property
    def provider(self) -> str | None:
        """The cloud provider, if its VLEK signed the report."""
        provider: str | None = self._document["provider"]
        return provider

    @property
    def notes(self) -> tuple[str, ...]:
        """A sentence for each of `note_codes`."""
        return tuple(self._document["notes"])

    @property
    def must_trust(self) -> tuple[str, ...]:
        """Whom the attested guest must trust, for people to read."""
        return tuple(self._document["must_trust"])

    @cached_property
    def container(self) -> Container | None:
        """The app and its statement, if the attested guest is a container's."""
        part = self._document.get("container")
        return None if part is None else read_container(part)

    @cached_property
    def boot(self) -> Boot | None:
        """What L1 booted, if the evidence has a quote of its TPM."""
        part = self._document.get("boot")
        return None if part is None else read_boot(part)

    def to_json(self) -> str:
        """What `nsvsm attest verify --json` prints."""
        return self._verdict.to_json()

    @cached_property
    def _document(self) -> Any:
        return json.loads(self.to_json())

    @overload
    def __getitem__(self, index: int) -> Level: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Level, ...]: ...
    def __getitem__(self, index: int | slice) -> Level | tuple[Level, ...]:
        return self.levels[index]

    def __iter__(self) -> Iterator[Level]:
        return iter(self.levels)

    def __len__(self) -> int:
        return len(self.levels)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Verified):
            return NotImplemented
        return self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(self.levels)

    def __str__(self) -> str:
        return self._verdict.to_text().rstrip("\n")

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, _verdict=_Written(self.to_json(), str(self))))


def read_verdict(verdict: Verdict) -> Verified:
    product = verdict.product()
    levels = read_levels(verdict, product)
    notes = tuple(verdict.note_codes())
    return Verified(levels, product, verdict.is_amd_rooted(), notes, verdict)
