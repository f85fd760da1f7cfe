"""Checks the caller's arguments, and brings them into the compiled module's form."""

import hashlib
import os
import re
from collections.abc import Collection
from datetime import datetime
from typing import Protocol

from ._errors import InputError

Bytes = bytes | bytearray | memoryview

_BYTES = (bytes, bytearray, memoryview)
_READ_IT = "pass the file's contents, as from Path(name).read_bytes()"
_PIECE = 1 << 18


class BinaryFile(Protocol):
    def read(self, size: int, /) -> bytes: ...


def _wrong_type(name: str, wanted: str, value: object, hint: str = "") -> TypeError:
    message = f"{name} must be {wanted}, not {type(value).__name__}"
    return TypeError(f"{message}: {hint}" if hint else message)


def contents(name: str, value: object, wanted: str = "bytes") -> bytes:
    if isinstance(value, _BYTES):
        return bytes(value)
    if isinstance(value, str):
        raise _wrong_type(name, wanted, value, f"{_READ_IT}, or encode() the text")
    is_file = isinstance(value, os.PathLike) or hasattr(value, "read")
    raise _wrong_type(name, wanted, value, _READ_IT if is_file else "")


def files(name: str, values: object) -> list[bytes]:
    """An iterator is refused: used twice, it would quietly turn revocation off."""
    if not isinstance(values, (tuple, list)):
        if isinstance(values, _BYTES):
            raise _wrong_type(name, "a list of bytes", values, f"write {name}=[...]")
        if isinstance(values, str) or not isinstance(values, Collection):
            raise _wrong_type(name, "a list of bytes", values)
    elif not values:
        return []
    return [contents(f"{name}[{index}]", value) for index, value in enumerate(values)]


def policy(value: object) -> bytes:
    if not isinstance(value, str):
        return contents("policy", value, "str or bytes")
    if "\n" not in value and value.endswith(".toml") and "=" not in value:
        raise InputError("policy", f"it looks like a file's name: {_READ_IT}")
    # A lone surrogate is left for the parser to refuse.
    return value.encode(errors="surrogatepass")


def _binary(name: str, value: object, least: int, most: int) -> bytes:
    hint = "if it is hex, decode it with bytes.fromhex()"
    if not isinstance(value, _BYTES):
        raise _wrong_type(name, "bytes", value, hint if isinstance(value, str) else "")
    data = bytes(value)
    if not least <= len(data) <= most:
        sizes = most if least == most else f"{least} to {most}"
        reason = f"expected {sizes} bytes, found {len(data)}"
        is_hex = re.fullmatch(rb"[0-9A-Fa-f]+\s*", data)
        raise InputError(name, f"{reason}: {hint}" if is_hex else reason)
    return data


def report_data(value: object) -> bytes:
    """An empty challenge would match the report of any guest that passed zeros."""
    return _binary("report_data", value, 1, 64).ljust(64, b"\0")


def measurement(value: object) -> bytes:
    return _binary("measurement", value, 48, 48)


def unix_time(value: object) -> int:
    if not isinstance(value, datetime):
        raise _wrong_type("at", "a datetime", value)
    if value.utcoffset() is None:
        raise InputError("at", "it has no time zone: give it tzinfo=timezone.utc")
    if value.timestamp() < 0:
        raise InputError("at", "it is before 1970")
    return int(value.timestamp())


def status(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise _wrong_type("status", "an int", value)
    if not 0 <= value <= 255:
        raise InputError("status", f"expected 0 to 255, found {value}")
    return value


def waiver(name: str, value: object) -> bool:
    """The text "false" from a configuration file must waive nothing."""
    if not isinstance(value, bool):
        raise _wrong_type(name, "True or False", value)
    return value


def digest(name: str, value: Bytes | BinaryFile) -> tuple[bytes, int]:
    """The SHA-256 and the size of some bytes, or of the rest of a file."""
    wanted = "bytes or a file that is open in binary mode"
    if isinstance(value, _BYTES) or not hasattr(value, "read"):
        data = contents(name, value, wanted)
        return hashlib.sha256(data).digest(), len(data)
    if hasattr(value, "encoding"):
        raise _wrong_type(name, wanted, value, 'open it with "rb"')
    sha256 = hashlib.sha256()
    size = 0
    # A file that would block gives None, which is not its end.
    while piece := contents(f"what {name}.read() returns", value.read(_PIECE)):
        sha256.update(piece)
        size += len(piece)
    return sha256.digest(), size
