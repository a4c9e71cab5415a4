"""Runs the examples of the pages on the language. A block with a title is a file; a console block shows some output."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

import kgen
from kgen.importers.formats import all_importers
from kgen.lang.checker import MATH_MODES
from kgen.tables.dtypes import DTYPES
from kgen.tables.functions import FUNCTIONS, REDUCTIONS

BLOCK = re.compile(r'(?ms)^```(\w+)(?: title="(.*?)")?\n(.*?)^```$')


def output_of(command):
    program, *arguments = shlex.split(command)
    if program == "cat":
        return Path(*arguments).read_text()
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "COLUMNS": "200"}
    ran = subprocess.run([sys.executable, "-m", program, *arguments], capture_output=True, text=True, env=environment)
    assert "Traceback" not in ran.stderr
    return ran.stdout + ran.stderr


@pytest.mark.parametrize("page", ["tutorial", "language", "importers"])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = BLOCK.findall((ROOT / f"docs/{page}.md").read_text(encoding="utf-8"))
    assert blocks
    for kind, title, text in blocks:
        if title:
            Path(title).write_text(text)
        elif kind in ("kgen", "yaml"):
            assert kgen.loads(text)
        elif kind == "python":
            exec(text, {})
        elif kind == "console":
            for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", text):
                assert shown in output_of(command)


@pytest.mark.parametrize(
    ("page", "words"), [("language", [*DTYPES, *FUNCTIONS, *REDUCTIONS, *MATH_MODES]), ("importers", all_importers())]
)
def test_every_word_is_documented(page, words):
    text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    assert [word for word in words if f"`{word}`" not in text and f"`{word}(" not in text] == []
