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
        (python_time(files), rust_time(program, files[:2])) for _ in range(ROUNDS)
    ]
    python, rust = (statistics.median(times) * 1e6 for times in zip(*rounds))
    ratios = sorted(ours / theirs for ours, theirs in rounds)
    print(
        f"A report takes {python:.0f} µs of CPU from Python and {rust:.0f} µs in the library: "
        f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )


if __name__ == "__main__":
    main()
