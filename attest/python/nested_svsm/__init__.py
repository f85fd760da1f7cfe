"""Verifies AMD SEV-SNP evidence offline, with the code of `nsvsm attest verify`.

Start with `verify`. docs/guide/python.md is the guide and the reference.
"""

from ._boot import Boot
from ._container import App, Container, Receipt, Stream, WorkloadData
from ._errors import Failure, InputError, Refused
from ._level import Level, Tcb
from ._native import VERSION as _VERSION
from ._verified import Verified
from ._verify import verify

__version__: str = _VERSION

__all__ = [
    "App",
    "Boot",
    "Container",
    "Failure",
    "InputError",
    "Level",
    "Receipt",
    "Refused",
    "Stream",
    "Tcb",
    "Verified",
    "WorkloadData",
    "verify",
]
