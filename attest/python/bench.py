"""Times the package beside the library. scripts/bench-python runs it.

Usage: bench.py VERIFY_RATE REPORT CERTIFICATE POLICY
"""

import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import nested_svsm

ROUNDS = 9
# As in attest/examples/verify_rate.rs.
SECONDS = 2


def python_time(files: list[str]) -> float:
    """The processor's seconds for one report."""
    report, certificate, policy = (Path(name).read_bytes() for name in files)
    count = 0
    start = time.process_time()
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        nested_svsm.verify(report, policy, certificates=[certificate])
        count += 1
    return (time.process_time() - start) / count


def children_time() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def rust_time(program: str, files: list[str]) -> float:
    """The same for the library."""
    start = children_time()
    rate = float(subprocess.check_output([program, *files]))
    return (children_time() - start) / (rate * SECONDS)


def main() -> None:
    program, *files = sys.argv[1:]
    rounds = [
        (rust_time(program, files), python_time(files), rust_time(program, files[:2]))
        for _ in range(ROUNDS)
    ]
    same, python, kept = zip(*rounds)
    print(f"From Python: {statistics.median(python) * 1e6:.0f} µs of CPU for a report")
    for title, times in [("with the same work", same), ("with a kept verifier", kept)]:
        ratios = sorted(ours / theirs for ours, theirs in zip(python, times))
        print(
            f"The library, {title}: {statistics.median(times) * 1e6:.0f} µs. "
            f"Python takes {statistics.median(ratios):.2f} times that "
            f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
