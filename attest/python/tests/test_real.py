"""Reports of real hardware. tests/python.rs links their folder as `data`."""

import json
import unittest
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from nested_svsm import Refused, Tcb, Verified, verify

CASES: list[dict[str, Any]] = json.loads(Path("data/reports/index.json").read_bytes())


def read(name: str) -> bytes:
    return Path("data", name).read_bytes()


def verify_case(
    case: dict[str, Any], file: str = "report.bin", **more: Any
) -> Verified:
    """With the measurement and the challenge that the index lists."""
    folder = f"reports/{case['case']}"
    return verify(
        read(f"{folder}/{file}"),
        f'version = 1\n[[level]]\nmeasurements = "{case["measurement"]}"',
        report_data=bytes.fromhex(case["report_data"]),
        certificates=[
            read(f"{folder}/{case['signer']}.der"),
            read("amd/milan/asvk.pem"),
        ],
        **{"at": datetime.fromisoformat(case["cert_not_before"]), **more},
    )


def named(name: str) -> dict[str, Any]:
    return next(case for case in CASES if case["case"] == name)


class RealReports(unittest.TestCase):
    def test_each_verifies_under_amds_root_with_its_fields(self) -> None:
        cases = [case for case in CASES if case["product"]]
        self.assertGreaterEqual(len(cases), 14)
        for case in cases:
            with self.subTest(case["case"]):
                debug = "debug" in case["case"]
                verified = verify_case(case, any_tcb=True, allow_debug=debug)
                self.assertEqual(
                    (verified.root, verified.product), ("amd", case["product"])
                )
                self.assertEqual(
                    (verified.is_amd_rooted, verified.is_emulated), (True, False)
                )
                self.assertEqual(
                    verified.provider is not None, case["signer"] == "vlek"
                )
                (level,) = verified
                for name in ("measurement", "report_data", "host_data", "chip_id"):
                    self.assertEqual(getattr(level, name).hex(), case[name])
                self.assertEqual(
                    (level.vmpl, level.allows_debug), (case["vmpl"], debug)
                )
                self.assertEqual(level.reported_tcb, Tcb(**case["reported_tcb"]))
                self.assertEqual(level.current_tcb, Tcb(**case["current_tcb"]))

    def test_old_firmware_is_refused_by_default(self) -> None:
        with self.assertRaises(Refused) as caught:
            verify_case(named("milan-v3-dstack"))
        self.assertEqual(caught.exception.codes, ("vulnerable-tcb",))

    def test_amds_revocation_list_is_judged_as_of_the_time(self) -> None:
        case = named("milan-v2-virtee")
        more: dict[str, Any] = {
            "any_tcb": True,
            "revocation_lists": [read("amd/milan/crl.der")],
        }
        verified = verify_case(
            case, at=datetime(2023, 5, 1, tzinfo=timezone.utc), **more
        )
        self.assertEqual(verified.note_codes, ("any-tcb",))
        with self.assertRaises(Refused) as caught:
            verify_case(case, at=None, **more)
        self.assertIn("crl-stale", caught.exception.codes)

    def test_azures_wrapper_gives_its_claims_and_the_guests_data(self) -> None:
        (level,) = verify_case(named("milan-v3-azure-hcl"), "hcl.bin", any_tcb=True)
        assert level.claims is not None
        self.assertEqual(level.kind, "azure-report")
        self.assertEqual(
            level.data, bytes.fromhex(json.loads(level.claims)["user-data"])
        )
