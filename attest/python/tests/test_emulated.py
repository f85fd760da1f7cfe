"""Verdicts on a test chip's evidence. tests/python.rs writes the files that these read."""

import copy
import dataclasses
import hashlib
import io
import json
import os
import pickle
import subprocess
import sys
import threading
import unittest
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import nested_svsm
from nested_svsm import Receipt, Refused, Stream, Tcb, Verified, WorkloadData

CHALLENGE = b"\xbe\xef"
PADDED = CHALLENGE.ljust(64, b"\0")


def read(name: str) -> bytes:
    return Path(name).read_bytes()


def verify(name: str, **changes: Any) -> Verified:
    """With the policy, the challenge and the root that a container's evidence needs."""
    usual: dict[str, Any] = {
        "policy": read("policy.toml").decode(),
        "report_data": CHALLENGE,
        "trust_roots": [read("root.pem")],
    }
    return nested_svsm.verify(read(name), **(usual | changes))


def codes(name: str, **changes: Any) -> tuple[str, ...]:
    try:
        verify(name, **changes)
    except Refused as refused:
        return refused.codes
    return ()


class Verdicts(unittest.TestCase):
    def test_a_chain_is_a_sequence_of_levels(self) -> None:
        verified = verify("workload.json")
        svsm, guest = verified
        self.assertEqual((svsm.kind, svsm.vmpl), ("anchor", 0))
        self.assertEqual((guest.kind, guest.vmpl), ("vmpl-guest", 2))
        self.assertEqual(svsm.measurement, b"\x51" * 48)
        self.assertEqual(guest.measurement, b"\x62" * 48)
        self.assertEqual(svsm.data, b"\x73" * 64)
        self.assertNotEqual(svsm.report_data, svsm.data)
        self.assertEqual((len(verified), verified[:1]), (2, (svsm,)))
        self.assertIs(verified.leaf, verified[-1])
        self.assertEqual(verified.root, "test")
        self.assertEqual((verified.is_emulated, verified.is_amd_rooted), (True, False))

    def test_a_quote_shows_what_l1_booted(self) -> None:
        self.assertIsNone(verify("workload.json").boot)
        boot = verify("quoted.json", policy=read("boot.toml")).boot
        assert boot is not None
        self.assertEqual((boot.kernel, boot.initrd), (b"\3" * 32, b"\4" * 32))
        self.assertEqual((boot.command_line, boot.boot_loaders), ("quiet", ()))
        self.assertEqual((boot.link, boot.pinned, len(boot.pcrs)), (0, True, 24))
        self.assertEqual(
            codes("workload.json", policy=read("boot.toml")), ("no-quote",)
        )

    def test_the_verdict_is_the_commands(self) -> None:
        command = [os.environ["NSVSM"], "attest", "verify", "workload.json"]
        command += (
            "--policy policy.toml --report-data beef --trust-root root.pem".split()
        )
        verified = verify("workload.json")
        self.assertEqual(f"{verified}\n", subprocess.check_output(command).decode())
        printed = subprocess.check_output([*command, "--json"]).decode()
        self.assertEqual(verified.to_json(), printed)
        document = json.loads(printed)
        for name in ("note_codes", "notes", "must_trust"):
            self.assertEqual(list(getattr(verified, name)), document[name])

    def test_each_field_of_a_level_is_the_reports(self) -> None:
        verified = verify(
            "report.json", policy=None, any_measurement=True, allow_debug=True
        )
        link = json.loads(verified.to_json())["links"][0]
        for name, value in dataclasses.asdict(verified.leaf).items():
            if isinstance(value, bytes) and name != "data":
                self.assertEqual(value.hex(), link[name], name)
        leaf = verified.leaf
        self.assertEqual((leaf.data, leaf.claims), (PADDED, None))
        self.assertEqual((leaf.version, leaf.guest_svn, leaf.platform_info), (3, 9, 2))
        self.assertEqual((leaf.guest_policy, leaf.allows_debug), (0xB0000, True))
        self.assertEqual(leaf.reported_tcb, Tcb(**link["reported_tcb"]))
        tcbs = (leaf.committed_tcb, leaf.launch_tcb, leaf.current_tcb)
        self.assertEqual([tcb.snp for tcb in tcbs], [101, 102, 103])
        self.assertEqual((verified.container, verified.provider), (None, None))

    def test_results_are_immutable_and_pickle(self) -> None:
        verified = verify("workload.json")
        for target, name in [
            (verified, "levels"),
            (verified, "container"),
            (verified.leaf, "vmpl"),
        ]:
            self.assertRaises(AttributeError, setattr, target, name, None)
        for other in (pickle.loads(pickle.dumps(verified)), copy.deepcopy(verified)):
            self.assertEqual({verified}, {other})
            self.assertEqual(
                (str(other), other.container), (str(verified), verified.container)
            )
        self.assertNotEqual(
            verified, verify("workload.json", report_data=None, any_challenge=True)
        )

    def test_each_need_holds_until_it_is_waived(self) -> None:
        bare: dict[str, Any] = {"policy": None, "report_data": None}
        needs = {
            "any_measurement": "no-identity",
            "any_challenge": "no-challenge",
            "allow_debug": "debug",
        }
        self.assertCountEqual(codes("report.json", **bare), needs.values())
        for waiver, code in needs.items():
            left = codes("report.json", **bare, **{waiver: True})
            self.assertCountEqual([*left, code], needs.values())
        any_app = read("any-app.toml")
        self.assertEqual(codes("workload.json", policy=any_app), ("no-host-data",))
        self.assertEqual(codes("workload.json", policy=any_app, any_host_data=True), ())

    def test_each_expectation_can_refuse(self) -> None:
        late = datetime(9999, 1, 1, tzinfo=timezone.utc)
        cases: list[tuple[dict[str, Any], set[str]]] = [
            ({"report_data": b"\xbe"}, {"report-data"}),
            ({"measurement": b"\x62" * 48}, set()),
            ({"measurement": b"\x63" * 48}, {"measurement"}),
            ({"trust_roots": []}, {"untrusted-root"}),
            (
                {"trust_roots": [], "certificates": [read("root.pem")]},
                {"untrusted-root"},
            ),
            ({"revocation_lists": [read("empty.crl")]}, set()),
            ({"revocation_lists": [read("revoking.crl")]}, {"revoked"}),
            ({"at": late}, {"certificate-expired"}),
            ({"status": 0}, {"no-receipt"}),
        ]
        for changes, expected in cases:
            self.assertEqual(set(codes("workload.json", **changes)), expected, changes)

    def test_a_refusal_explains_itself_and_pickles(self) -> None:
        with self.assertRaises(Refused) as caught:
            verify("workload.json", report_data=None)
        for refused in (caught.exception, pickle.loads(pickle.dumps(caught.exception))):
            self.assertEqual(
                (refused.codes, refused.is_authentic), (("no-challenge",), True)
            )
            self.assertEqual(refused.failures[0].level, 1)
            self.assertIn("a replay would pass [no-challenge]", str(refused))
            self.assertIn("add report_data=... with the challenge", str(refused))
            self.assertIn("any_challenge=True waives this", str(refused))
        self.assertNotIsInstance(caught.exception, ValueError)
        with self.assertRaisesRegex(Refused, r"add trust_roots=\.\.\. only") as caught:
            verify("workload.json", trust_roots=[])
        self.assertFalse(caught.exception.is_authentic)

    def test_other_threads_run_meanwhile(self) -> None:
        evidence = read("workload.json")
        policy = read("policy.toml")
        roots = [read("root.pem")]
        # With this interval, the thread gets the GIL only if this one lets go of it.
        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1000)
        go = threading.Event()
        ran: list[bool] = []
        thread = threading.Thread(target=lambda: ran.append(go.wait()))
        thread.start()
        self.addCleanup(thread.join)
        go.set()
        for _ in range(20_000):
            nested_svsm.verify(evidence, policy, CHALLENGE, roots)
            if ran:
                break
        self.assertTrue(ran)


class Containers(unittest.TestCase):
    def test_a_workloads_evidence_has_its_app_and_its_data(self) -> None:
        verified = verify("workload.json")
        assert verified.container is not None
        self.assertEqual(verified.container.statement, WorkloadData(data=PADDED))
        app = verified.container.app
        self.assertEqual(
            (app.host_data, app.root_hash), (verified.leaf.host_data, b"\x07" * 32)
        )
        self.assertEqual((app.image_digest, app.image_id), ("sha256:d1", None))
        self.assertEqual(
            (app.args, dict(app.env)), (("tr", "a-z", "A-Z"), {"LANG": "C"})
        )
        self.assertEqual((app.uid, app.gid, app.groups, app.workdir), (1, 2, (3,), "/"))
        self.assertEqual((app.stdin, app.network, app.scratch), (True, False, 16 << 20))
        self.assertEqual((app.ports, app.tls_ports), ((80, 443), (443,)))
        self.assertEqual((app.secrets, app.broker_key), (("token",), b"\x08" * 32))
        self.assertIn("standard input", app.l1_can_feed)
        self.assertIn("the exit status", app.l1_can_see)

    def test_a_receipt_passes_only_with_its_streams(self) -> None:
        def stream(data: bytes) -> Stream:
            return Stream(sha256=hashlib.sha256(data).digest(), size=len(data))

        large = b"abc" * 100_000
        verified = verify(
            "receipt.json", input=io.BytesIO(large), output=b"ABC", status=3
        )
        assert verified.container is not None
        receipt = Receipt(
            challenge=PADDED,
            input=stream(large),
            output=stream(b"ABC"),
            errors=stream(b"oh"),
            status=3,
            memory=256 << 20,
            cpus=2,
            unread=1,
            ended_first=True,
        )
        self.assertEqual(verified.container.statement, receipt)
        self.assertIn("errors-not-compared", verified.note_codes)
        self.assertEqual(codes("receipt.json"), ("unexpected-receipt",))
        self.assertEqual(codes("receipt.json", errors=b"oh"), ("status",))
        for name in ("input", "output", "errors"):
            self.assertEqual(codes("receipt.json", status=3, **{name: b""}), (name,))
