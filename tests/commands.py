"""Runs the `kgen` command in this process, or from a copy of the checkout that a test may edit."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
from support import ROOT

from kgen.cli import main
from kgen.toolchain import cache, host


def small_kernel(name, dtype="f32", value="matmul(a, b)", lines="size m=3, n=5, k=7"):
    """It compiles and checks quickly."""
    operands = f"a: {dtype}[m, k]\n b: {dtype}[k, n]\n out y: {dtype}[m, n] = {value}"
    return f"kernel {name} {{\n {operands}\n {lines}\n schedule engine=direct, split=1\n}}\n"


@dataclass
class Outcome:
    status: int
    output: str

    @property
    def results(self):
        assert Path("results.json").exists(), self.output
        return json.loads(Path("results.json").read_text())

    def of(self, field):
        """A field of each kernel's last problem."""
        return {problem["kernel"]: problem[field] for problem in self.results["problems"]}

    @property
    def compiled(self):
        """The kernels whose instances were not in the cache."""
        fresh = {instance["name"] for instance in self.results["instances"] if not instance["cached"]}
        return {kernel for kernel, instance in self.of("instance").items() if instance in fresh}


def kgen(*arguments):
    output = io.StringIO()
    with (
        mock.patch("sys.argv", ["kgen", *map(str, arguments)]),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return Outcome(ended.value.code or 0, output.getvalue())


def build_arguments(*more, device="cpu"):
    return ["build", "specs", "--device", device, "--jobs", "1", "--json", "results.json", *more]


@contextlib.contextmanager
def project(folder, text):
    """The current folder, with a spec and a cache of its own. That starts with the emulator, which is slow to make."""
    emulator = cache.export(host.emulator_library())
    (folder / "specs").mkdir()
    (folder / "specs/a.kgen").write_text(text)
    with contextlib.chdir(folder), mock.patch.dict(os.environ, KGEN_CACHE_DIR=str(folder / "cache")):
        cache.adopt(emulator)
        yield folder


def environment_for(root):
    """That of a process which imports kgen from this checkout."""
    path = os.pathsep.join(filter(None, [str(root / "src"), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": ""}


class Checkout:
    def __init__(self, folder):
        self.root = folder / "checkout"
        for name in ("src", "templates", "grammar"):
            shutil.copytree(ROOT / name, self.root / name)

    def edit(self, file, old, new):
        text = (self.root / file).read_text()
        assert old in text
        (self.root / file).write_text(text.replace(old, new, 1))

    def start(self, *arguments, **options):
        environment = environment_for(self.root)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, "-m", "kgen", *arguments], env=environment, **pipes, **options)

    def kgen(self, *arguments, **options):
        return finish(self.start(*arguments, **options))


def finish(process, limit_s=300):
    try:
        output, _ = process.communicate(timeout=limit_s)
    finally:
        process.kill()
    return Outcome(process.returncode, output)


def wait_until(condition, limit_s=200):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
