"""`kgen init`, `kgen doctor`, `--version` and completion."""

import os
import re
import subprocess
import sys

import yaml
from support import ROOT

import kgen


def run(*arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "src"), **environment}
    command = [sys.executable, "-m", "kgen", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_init_starts_a_library_and_replaces_nothing(tmp_path):
    (tmp_path / ".gitignore").write_text("mine\n")
    result = run("init", tmp_path, "--requirement", "kgen==1")
    assert result.returncode == 0
    assert f"kept  {tmp_path / '.gitignore'}" in result.stdout
    assert (tmp_path / ".gitignore").read_text() == "mine\n"
    assert (tmp_path / "requirements.txt").read_text() == "kgen==1\n"
    assert list(kgen.load(tmp_path / "specs")) == ["linear_gelu", "rms_norm"]
    workflow = yaml.safe_load((tmp_path / ".github/workflows/kernels.yml").read_text())
    assert {"run": "kgen build specs --json results.json"} in workflow["jobs"]["build"]["steps"]


def test_init_in_a_file_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    result = run("init", tmp_path / "file")
    assert result.returncode == 2
    assert result.stderr.startswith(f"cannot write to {tmp_path / 'file'}: Not a directory\n  hint: ")


def test_doctor_names_what_is_missing_and_how_to_get_it(tmp_path):
    (tmp_path / "file").touch()
    result = run("doctor", CXX="no-such-compiler", KGEN_CACHE_DIR=str(tmp_path / "file"))
    assert result.returncode == 1
    assert re.search(r"^ok +NVRTC", result.stdout, re.MULTILINE)
    assert re.search(r"C\+\+ compiler .*no-such-compiler.*\n.*Hint: ", result.stdout)
    assert re.search(r"MISSING cache .*\n.*KGEN_CACHE_DIR", result.stdout)


def test_version():
    assert re.fullmatch(r"kgen (\d+\.\d+\.\d+|\(not installed as a package\))\n", run("--version").stdout)


def test_the_shell_completes_commands():
    assert run(_KGEN_COMPLETE="complete_bash", COMP_WORDS="kgen exp", COMP_CWORD="1").stdout.split()[-1] == "export"
