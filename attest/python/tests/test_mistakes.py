"""Arguments of the wrong type or form. tests/python.rs writes the files that these read."""

import io
import pickle
import unittest
from datetime import date, datetime, timezone
from pathlib import Path
from typing import Any

import nested_svsm
from nested_svsm import InputError, Refused


def verify(**changes: Any) -> nested_svsm.Verified:
    usual: dict[str, Any] = {
        "evidence": Path("workload.json").read_bytes(),
        "policy": Path("policy.toml").read_text(),
        "report_data": b"\xbe\xef",
        "trust_roots": [Path("root.pem").read_bytes()],
    }
    return nested_svsm.verify(**(usual | changes))


class Mistakes(unittest.TestCase):
    def test_a_wrong_type_is_named_with_its_cure(self) -> None:
        cases: list[tuple[str, object, str]] = [
            ("evidence", "workload.json", "not str: pass the file's contents"),
            ("evidence", Path("workload.json"), "Path: pass the file's contents"),
            ("evidence", io.BytesIO(b"{}"), "pass the file's contents"),
            ("evidence", 1184, "must be bytes, not int"),
            ("policy", Path("policy.toml"), "must be str or bytes"),
            ("report_data", "beef", "bytes.fromhex()"),
            ("report_data", 64, "must be bytes, not int"),
            ("measurement", "62" * 48, "bytes.fromhex()"),
            ("trust_roots", b"a root", "write trust_roots=[...]"),
            ("trust_roots", "root.pem", "must be a list of bytes, not str"),
            ("trust_roots", ["root.pem"], "trust_roots[0] must be bytes"),
            ("certificates", None, "must be a list of bytes, not NoneType"),
            ("revocation_lists", b"", "write revocation_lists=[...]"),
            ("revocation_lists", iter([]), "must be a list of bytes"),
            ("at", date(2026, 7, 1), "must be a datetime, not date"),
            ("status", False, "must be an int, not bool"),
            ("input", "abc", "encode() the text"),
            ("output", io.StringIO(""), 'open it with "rb"'),
            ("any_tcb", "false", "must be True or False, not str"),
        ]
        for name, value, text in cases:
            with self.subTest(name=name, value=value):
                with self.assertRaises(TypeError) as caught:
                    verify(**{name: value})
                self.assertTrue(str(caught.exception).startswith(name))
                self.assertIn(text, str(caught.exception))

    def test_what_cannot_be_read_is_no_refusal(self) -> None:
        cases: list[tuple[str, object, str]] = [
            ("evidence", b"", "it is empty"),
            ("evidence", bytes(2 << 20), "larger than the limit"),
            ("policy", "policy.toml", "it looks like a file's name"),
            ("policy", "version = 1\ncolour = 2", "line 2"),
            ("policy", "", "cannot read policy"),
            ("policy", "version = '\ud800'", "not in UTF-8"),
            ("report_data", b"", "expected 1 to 64 bytes, found 0"),
            ("report_data", b"be" * 64, "found 128: if it is hex"),
            ("measurement", bytes(32), "expected 48 bytes, found 32"),
            ("trust_roots", [Path("root.pem").read_bytes(), b"x"], "trust_roots[1]"),
            ("certificates", [b""], "certificates[0]"),
            ("revocation_lists", [b"x"], "revocation_lists[0]"),
            ("at", datetime(2026, 7, 1), "no time zone"),
            ("at", datetime(1969, 1, 1, tzinfo=timezone.utc), "before 1970"),
            ("status", -9, "expected 0 to 255"),
        ]
        for name, value, text in cases:
            with self.subTest(name=name, text=text):
                with self.assertRaises(InputError) as caught:
                    verify(**{name: value})
                error = pickle.loads(pickle.dumps(caught.exception))
                self.assertIsInstance(error, ValueError)
                self.assertNotIsInstance(error, Refused)
                self.assertTrue(error.argument.startswith(name))
                self.assertIn(text, str(error))

    def test_any_bytes_and_any_collection_will_do(self) -> None:
        verified = verify(
            evidence=memoryview(Path("workload.json").read_bytes()),
            policy=Path("policy.toml").read_text().encode("utf-16"),
            report_data=bytearray(b"\xbe\xef\0"),
            trust_roots={Path("root.pem").read_bytes()},
        )
        self.assertEqual(verified, verify())
