"""What a container's evidence has beside its levels."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class App:
    """What runs in the container, and all that L1 can feed it and see of it."""

    host_data: bytes
    """Its identity, which covers all the rest."""
    image_digest: str | None
    image_id: str | None
    root_hash: bytes
    args: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    """Names and values, as `dict` takes them."""
    uid: int
    gid: int
    groups: tuple[int, ...]
    workdir: str
    stdin: bool
    network: bool
    ports: tuple[int, ...]
    tls_ports: tuple[int, ...]
    scratch: int | None
    """The size of its scratch disk, in bytes."""
    secrets: tuple[str, ...]
    """The names of those that it fetches at its start."""
    broker_key: bytes | None
    l1_can_feed: tuple[str, ...]
    l1_can_see: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Stream:
    """All the bytes of a standard stream."""

    sha256: bytes
    size: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Receipt:
    """Init's statement about a run that came to its own end."""

    challenge: bytes
    input: Stream
    output: Stream
    errors: Stream
    status: int
    memory: int
    """In bytes."""
    cpus: int
    unread: int
    """How many bytes at the end of the input the workload did not read."""
    ended_first: bool
    """Whether the workload ended before its input did."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkloadData:
    """The 64 bytes that the workload chose while it ran."""

    data: bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class Container:
    """An app, and what its init attested."""

    app: App
    statement: Receipt | WorkloadData


def read_container(part: dict[str, Any]) -> Container:
    """From the key `container` of `nsvsm attest verify --json`."""
    return Container(app=_app(part["app"]), statement=_statement(part["statement"]))


def _app(app: dict[str, Any]) -> App:
    process = app["process"]
    secrets = app["secrets"]
    return App(
        host_data=bytes.fromhex(app["host_data"]),
        image_digest=app["image"]["digest"],
        image_id=app["image"]["id"],
        root_hash=bytes.fromhex(app["root"]["hash"]),
        args=tuple(process["args"]),
        env=tuple(process["env"].items()),
        uid=process["user"]["uid"],
        gid=process["user"]["gid"],
        groups=tuple(process["user"]["groups"]),
        workdir=process["workdir"],
        stdin=app["stdin"],
        network=app["network"],
        ports=tuple(app["ports"]),
        tls_ports=tuple(app["tls_ports"]),
        scratch=app["scratch"],
        secrets=tuple(secrets["names"]) if secrets else (),
        broker_key=bytes.fromhex(secrets["broker_key"]) if secrets else None,
        l1_can_feed=tuple(app["l1_can_feed"]),
        l1_can_see=tuple(app["l1_can_see"]),
    )


def _statement(statement: dict[str, Any]) -> Receipt | WorkloadData:
    """No argument of `verify` lets a statement of any other kind pass."""
    if "workload" in statement:
        return WorkloadData(data=bytes.fromhex(statement["workload"]))
    receipt = statement["receipt"]
    return Receipt(
        challenge=bytes.fromhex(receipt["challenge"]),
        input=_stream(receipt["input"]),
        output=_stream(receipt["output"]),
        errors=_stream(receipt["errors"]),
        status=receipt["status"],
        memory=receipt["memory"],
        cpus=receipt["cpus"],
        unread=receipt["unread"],
        ended_first=receipt["ended_first"],
    )


def _stream(stream: dict[str, Any]) -> Stream:
    return Stream(sha256=bytes.fromhex(stream["sha256"]), size=stream["size"])
