"""What L1's TPM measured."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Boot:
    """L1's boot. Digests are SHA-256, and those of programs are Authenticode's."""

    link: int
    """The index of the SVSM whose TPM this is."""
    pinned: bool
    """Whether the policy pinned the kernel. If not, L1 may run anything."""
    direct: bool
    secure_boot: bool
    drivers: tuple[bytes, ...]
    boot_loaders: tuple[bytes, ...]
    kernel: bytes | None
    kernel_is_file: bool
    """Whether `kernel` is a plain hash, from GRUB without Secure Boot."""
    initrd: bytes | None
    command_line: str | None
    """None unless a digest proves it."""
    pcrs: tuple[bytes, ...]
    replayed: tuple[int, ...]
    """The PCRs that the event log accounts for."""


def read_boot(part: Any) -> Boot:
    fields = part | {"replayed": tuple(part["replayed"])}
    for name in ("drivers", "boot_loaders", "pcrs"):
        fields[name] = tuple(map(bytes.fromhex, part[name]))
    for name in ("kernel", "initrd"):
        fields[name] = part[name] and bytes.fromhex(part[name])
    return Boot(**fields)
