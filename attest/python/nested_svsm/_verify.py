"""The package's one function."""

from collections.abc import Collection
from datetime import datetime

from . import _arguments as check
from . import _native
from ._arguments import BinaryFile, Bytes
from ._errors import read_refusal
from ._verified import Verified, read_verdict


def verify(
    evidence: Bytes,
    policy: str | Bytes | None = None,
    report_data: Bytes | None = None,
    trust_roots: Collection[Bytes] = (),
    *,
    certificates: Collection[Bytes] = (),
    revocation_lists: Collection[Bytes] = (),
    at: datetime | None = None,
    measurement: Bytes | None = None,
    input: Bytes | BinaryFile | None = None,
    output: Bytes | BinaryFile | None = None,
    errors: Bytes | BinaryFile | None = None,
    status: int | None = None,
    allow_debug: bool = False,
    any_measurement: bool = False,
    any_host_data: bool = False,
    any_challenge: bool = False,
    any_tcb: bool = False,
) -> Verified:
    """Checks every signature from a trusted root down, and then the policy.

    Nothing passes without an identity, a challenge and, under AMD's roots, firmware
    with the fixes of AMD's bulletins, unless each is waived by name. It uses no
    network, and other threads run meanwhile.

    Args:
        evidence: The contents of an evidence file, or a single report.
        policy: The contents of a policy file. `nsvsm attest policy` writes one.
        report_data: The challenge that the last level must answer, from 1 to 64
            bytes. Zeros fill the rest.
        trust_roots: Roots to trust as well as AMD's, such as the emulator's. Whoever
            holds such a key can forge any evidence, so never pass one that came with it.
        certificates: Certificates to use but not to trust: DER, PEM or a GHCB table.
        revocation_lists: DER or PEM. With any, the evidence needs a current one from
            its root.
        at: The time as of which dates are judged, with a time zone. By default now.
        measurement: What the last level must have, on top of the policy.
        input: Demands a container's receipt, with this as the run's standard input.
            A file is hashed from where it stands to its end.
        output: The same for standard output.
        errors: The same for standard error.
        status: Demands a receipt with this exit status. Without it, a receipt needs 0.
        allow_debug: Accepts a last level that keeps nothing from whoever launched it.
        any_measurement: Waives the identity: the last level may be any software.
        any_host_data: Waives a container's identity: it may be anybody's app.
        any_challenge: Waives the challenge: the evidence may be a replay.
        any_tcb: Waives AMD's TCB floors: the firmware may have known flaws.

    Raises:
        Refused: The evidence is not authentic, or does not meet the policy.
        InputError: An argument could not be read.
        TypeError: An argument has the wrong type.
    """
    request: _native.Request = {
        "evidence": check.contents("evidence", evidence),
        "policy": None if policy is None else check.policy(policy),
        "report_data": None if report_data is None else check.report_data(report_data),
        "measurement": None if measurement is None else check.measurement(measurement),
        "trust_roots": check.files("trust_roots", trust_roots),
        "certificates": check.files("certificates", certificates),
        "revocation_lists": check.files("revocation_lists", revocation_lists),
        "at": None if at is None else check.unix_time(at),
        "status": None if status is None else check.status(status),
        "allow_debug": check.waiver("allow_debug", allow_debug),
        "any_measurement": check.waiver("any_measurement", any_measurement),
        "any_host_data": check.waiver("any_host_data", any_host_data),
        "any_challenge": check.waiver("any_challenge", any_challenge),
        "any_tcb": check.waiver("any_tcb", any_tcb),
        "input": None if input is None else check.digest("input", input),
        "output": None if output is None else check.digest("output", output),
        "errors": None if errors is None else check.digest("errors", errors),
    }
    try:
        verdict = _native.verify(request)
    except _native.Refusal as refusal:
        raise read_refusal(refusal.args[0]) from None
    return read_verdict(verdict)
