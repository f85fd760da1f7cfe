"""One level of verified evidence."""

import json
from dataclasses import dataclass
from typing import Literal

from ._native import Verdict

_DEBUG = 1 << 19


@dataclass(frozen=True, slots=True, kw_only=True)
class Tcb:
    """The firmware's security versions. A component that the product lacks is None."""

    fmc: int | None = None
    bootloader: int | None = None
    tee: int
    snp: int
    microcode: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Level:
    """A VM or a nested guest, as its report describes it."""

    kind: Literal["report", "azure-report", "anchor", "vmpl-guest", "keyed-guest"]
    measurement: bytes
    host_data: bytes
    vmpl: int
    report_data: bytes
    """REPORT_DATA. In an anchor, a keyed guest and on Azure it is a hash over `data`."""
    data: bytes
    """The 64 bytes that the requester chose. A container chooses its statement's hash."""
    claims: bytes | None
    """The JSON of Azure's paravisor."""
    guest_policy: int
    guest_svn: int
    family_id: bytes
    image_id: bytes
    id_key_digest: bytes
    author_key_digest: bytes
    report_id: bytes
    chip_id: bytes
    platform_info: int
    version: int
    reported_tcb: Tcb
    committed_tcb: Tcb
    launch_tcb: Tcb
    current_tcb: Tcb

    @property
    def allows_debug(self) -> bool:
        """Whether whoever launched it can read and change it."""
        return bool(self.guest_policy & _DEBUG)


# The library splits a TCB into components only in its JSON, which is slow to write
# and read. A fleet has few different TCBs, so they are kept by product and bytes.
_known_tcbs: dict[tuple[str, bytes], Tcb] = {}
_MAX_KNOWN_TCBS = 256


def read_levels(verdict: Verdict, product: str) -> tuple[Level, ...]:
    levels = []
    for index, fields in enumerate(verdict.levels()):
        for name in ("reported_tcb", "committed_tcb", "launch_tcb", "current_tcb"):
            key = (product, fields[name])
            tcb = _known_tcbs.get(key)
            if tcb is None:
                tcb = Tcb(**json.loads(verdict.to_json())["links"][index][name])
                if len(_known_tcbs) >= _MAX_KNOWN_TCBS:
                    _known_tcbs.clear()
                _known_tcbs[key] = tcb
            fields[name] = tcb
        levels.append(Level(**fields))
    return tuple(levels)
