"""Runs a compiler that ends when this process does, even by `kill -9`, which leaves no chance to clean up."""

import subprocess
from collections.abc import Sequence

# Its input closes when we are done or dead. It then ends its process group: the compiler, and what that has started.
_WATCHER = ("/bin/sh", "-c", "read line; kill 0")


def run_tethered(command: Sequence[str], given: str) -> subprocess.CompletedProcess[str]:
    with subprocess.Popen(_WATCHER, stdin=subprocess.PIPE, process_group=0) as watcher:
        return subprocess.run(
            command, input=given, capture_output=True, encoding="utf-8", check=False, process_group=watcher.pid
        )
