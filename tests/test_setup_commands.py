"""`kgen init`, `kgen doctor`, `--version` and completion."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml
from support import ROOT

import kgen
from kgen.cli.commands import init
from kgen.export.starter import DATA
from kgen.installation import install_command

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Makes kgen seem to have been installed from this origin."""

    def install(origin):
        info = tmp_path / "installed/kgen-1.2.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: kgen\nVersion: 1.2\n")
        if origin:
            (info / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.syspath_prepend(info.parent)

    return install


def run(*arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "src"), **environment}
    command = [sys.executable, "-m", "kgen", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_init_starts_a_library_and_replaces_nothing(tmp_path):
    (tmp_path / ".gitignore").write_text("mine\n")
    result = run("init", tmp_path, "--requirement", "kgen==1")
    assert "on PyPI, kgen is another project" in result.stdout
    assert result.returncode == 0
    assert f"kept  {tmp_path / '.gitignore'}" in result.stdout
    assert (tmp_path / ".gitignore").read_text() == "mine\n"
    assert (tmp_path / "requirements.txt").read_text() == "kgen==1\n"
    assert list(kgen.load(tmp_path / "specs")) == ["linear_gelu", "rms_norm"]
    workflow = yaml.safe_load((tmp_path / ".github/workflows/kernels.yml").read_text())
    assert {"run": "kgen build specs --json results.json"} in workflow["jobs"]["build"]["steps"]


def test_a_library_from_a_local_kgen_carries_it_and_advises_a_build_inside(tmp_path, installed, monkeypatch, capsys):
    installed({"url": "file:///home/me/kgen", "dir_info": {}})
    monkeypatch.chdir(tmp_path)
    init.command(Path("my lib"))
    assert capsys.readouterr().out.endswith("next: cd 'my lib' && kgen build specs\n")
    wheel = Path("my lib", Path("my lib/requirements.txt").read_text().strip())
    assert wheel == Path("my lib/vendor/kgen-1.2-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall("site")
    files = importlib.metadata.PathDistribution(Path("site/kgen-1.2.dist-info")).files
    assert {file.locate() for file in files} == {path for path in Path("site").rglob("*") if path.is_file()}
    assert set(DATA) == set(PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"])
    result = run("generate", "my lib/specs", "--only", "rms_norm", "--jobs", 1, PYTHONPATH=str(tmp_path / "site"))
    assert (result.returncode, len(list(Path("generated").rglob("*.cu")))) == (0, 1)


GIT = {"url": "https://example.org/kgen.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}


def test_a_library_from_a_repositorys_kgen_names_the_commit(tmp_path, installed):
    installed(GIT)
    init.command(tmp_path / "lib")
    assert (tmp_path / "lib/requirements.txt").read_text() == "kgen @ git+https://example.org/kgen.git@abc\n"
    assert not (tmp_path / "lib/vendor").exists()


@pytest.mark.parametrize(
    ("origin", "command"),
    [
        (GIT, "pip install 'kgen[hip] @ git+https://example.org/kgen.git@abc'"),
        ({"url": "file:///my%20work/kgen", "dir_info": {"editable": True}}, "pip install -e '/my work/kgen[hip]'"),
        (
            {"url": "file:///dist/kgen-1.2.whl", "archive_info": {}},
            "pip install 'kgen[hip] @ file:///dist/kgen-1.2.whl'",
        ),
        (None, "in a checkout of kgen, pip install '.[hip]'"),
    ],
)
def test_an_extra_is_installed_from_where_kgen_came(installed, origin, command):
    installed(origin)
    assert install_command("hip") == command


def test_nothing_advises_installing_kgen_by_its_bare_name():
    bare = re.compile(r"""(?:pipx?|uv) (?:install|add) (?:-\S+ )*["']?kgen(?:\[[^\]]*\])?(?:[=<>"'`]|\s+[^@\s]|$)""")
    assert bare.search("pip install 'kgen[hip]'")
    patterns = ("*.md", "docs/*.md", "src/**/*.py", "templates/init/*", "templates/export/*", ".github/*/*")
    assert [path for pattern in patterns for path in ROOT.glob(pattern) if bare.search(path.read_text())] == []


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
