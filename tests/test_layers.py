"""Imports point one way."""

import ast

import pytest
from support import ROOT

SOURCE = ROOT / "src/kgen"
# Each may import only those before it.
ORDER = """errors resources installation files reading symbolic tables model plan lang importers normal emit engines
partition gradient aten sources toolchain runtime dispatch check build tune bench report export api backend doctor
cli""".split()  # noqa: SIM905


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_every_package_has_its_place():
    found = {path.relative_to(SOURCE).parts[0].removesuffix(".py") for path in SOURCE.rglob("*.py")}
    assert found - {"__init__", "__main__"} == set(ORDER)


@pytest.mark.parametrize("name", ORDER)
def test_a_package_imports_only_those_before_it(name):
    later = {f"kgen.{other}" for other in ORDER[ORDER.index(name) + 1 :]}
    files = [*(SOURCE / name).rglob("*.py"), *SOURCE.glob(f"{name}.py")]
    assert [(path.name, x) for path in files for x in imported(path) if ".".join(x.split(".")[:2]) in later] == []
