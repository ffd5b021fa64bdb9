"""The wall-clock time of `make demo` after the install. Run it on a quiet machine."""

import subprocess
import tempfile
import time

from benchmarks.harness import ROOT, Targets


def main() -> None:
    subprocess.run(["make", "install"], cwd=ROOT, check=True)
    with tempfile.TemporaryDirectory() as runs:
        start = time.monotonic()
        subprocess.run(["make", "demo", f"RUNS={runs}"], cwd=ROOT, check=True)
        seconds = time.monotonic() - start
    targets = Targets()
    targets.check("seconds", seconds, high=75)
    targets.finish()


if __name__ == "__main__":
    main()
