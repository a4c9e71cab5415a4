"""Measures what owning a library costs: `python benchmarks/library.py [--built] specs`. docs/ci.md has the figures."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KERNEL = """kernel product_{0} {{
  a: f16[m, k]
  b: f16[n, k]
  out y: f16[m, n] = matmul(a, b) + {0}
  size m={1}, n=1024, k=512
}}
"""


def measure(title: str, arguments: list[str], cache: Path | None = None, repeats: int = 1) -> None:
    """Medians. The CPU time includes the workers', and the memory is that of the largest process."""
    environment = os.environ | ({"KGEN_CACHE_DIR": str(cache)} if cache else {})
    samples = []
    for _ in range(repeats):
        started = time.perf_counter()
        command = [sys.executable, "-m", "kgen", *arguments]
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"kgen {' '.join(arguments)} failed")
        samples.append((time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))
    wall_s, cpu_s, memory_mb = map(statistics.median, zip(*samples, strict=True))
    print(f"{title:<44}{wall_s:7.2f} s{cpu_s:8.2f} s of CPU{memory_mb:6.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs")
    parser.add_argument("--built", action="store_true", help="the cache already holds a build of the specs")
    options = parser.parse_args()
    measure("--help", ["--help"], repeats=5)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.built:
            measure("build, nothing changed", ["build", options.specs, "--out", f"{name}/built"], repeats=3)
        generate = ["generate", options.specs, "--out", f"{name}/out"]
        measure("generate, empty cache", generate, folder / "cache")
        measure("generate --check", [*generate, "--check"], folder / "cache", repeats=3)
        for count in (100, 1000):
            spec = folder / f"{count}.kgen"
            spec.write_text("".join(KERNEL.format(index, 64 + 8 * (index % 100)) for index in range(count)))
            for state in ("empty", "full"):
                arguments = ["generate", str(spec), "--out", f"{name}/out{count}"]
                measure(f"generate {count} kernels, {state} cache", arguments, folder / f"cache{count}")


if __name__ == "__main__":
    main()
