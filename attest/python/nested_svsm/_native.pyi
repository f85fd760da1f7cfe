from typing import Any, TypedDict, final, type_check_only

__all__ = ["VERSION", "Refusal", "Verdict", "verify"]

VERSION: str

class Refusal(Exception): ...

@type_check_only
class Request(TypedDict):
    evidence: bytes
    policy: bytes | None
    report_data: bytes | None
    measurement: bytes | None
    trust_roots: list[bytes]
    certificates: list[bytes]
    revocation_lists: list[bytes]
    at: int | None
    input: tuple[bytes, int] | None
    output: tuple[bytes, int] | None
    errors: tuple[bytes, int] | None
    status: int | None
    allow_debug: bool
    any_measurement: bool
    any_host_data: bool
    any_challenge: bool
    any_tcb: bool

@final
class Verdict:
    def levels(self) -> list[dict[str, Any]]: ...
    def product(self) -> str: ...
    def is_amd_rooted(self) -> bool: ...
    def note_codes(self) -> list[str]: ...
    def to_json(self) -> str: ...
    def to_text(self) -> str: ...

def verify(request: Request) -> Verdict: ...
