"""What a run that is killed while it writes leaves behind."""

import os
import subprocess
import sys
from pathlib import Path

from support import ROOT

from kgen import files

KILLED_WHILE_WRITING = """
import os, pathlib, kgen.cli
replace = pathlib.Path.replace
pathlib.Path.replace = lambda old, new: os.kill(os.getpid(), 9) if new.suffix == ".cu" else replace(old, new)
kgen.cli.main()
"""


def test_the_next_generate_removes_what_a_killed_one_was_writing(tmp_path):
    def generate(*program):
        command = [sys.executable, *program, "generate", "k.kgen", "--jobs", "1"]
        environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=False).returncode

    (tmp_path / "k.kgen").write_text("kernel k { x: f32[n]; out y: f32[n] = x }")
    assert generate("-c", KILLED_WHILE_WRITING) == -9
    (left,) = tmp_path.rglob("*.partial")
    (mine := left.with_name(".mine.partial")).touch()
    assert generate("-m", "kgen") == 0
    assert list(tmp_path.rglob("*.partial")) == [mine]


def test_a_write_survives_another_runs_clearing_up(tmp_path, monkeypatch):
    replace, survivors = Path.replace, []

    def clear_first(partial, path):
        files.clear_partials(tmp_path)
        survivors.append(partial.exists())
        return replace(partial, path)

    monkeypatch.setattr(Path, "replace", clear_first)
    files.write_atomically(tmp_path / "file", b"whole")
    assert survivors == [False, True]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"whole"}
