"""Runs the manual's examples. A block with a title is a file; a console block shows some of a command's output."""

import re
import shlex
from pathlib import Path

import commands
import pytest
import typer
from support import ROOT

import kgen
from kgen.cli import application
from kgen.importers.formats import all_importers
from kgen.lang.checker import MATH_MODES
from kgen.tables.dtypes import DTYPES
from kgen.tables.functions import FUNCTIONS, REDUCTIONS

BLOCK = re.compile(r'(?ms)^```(\w+)(?: title="(.*?)")?\n(.*?)^```$')
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(application()).commands


def check_command(command, shown):
    program, *arguments = shlex.split(command)
    if program == "cat":
        assert shown
        assert shown in Path(*arguments).read_text()
        return
    assert program == "kgen"
    outcome = commands.kgen(*arguments)
    refused, troubled = re.match(r"\S+:\d+:\d+: ", shown), re.search("unsupported|failed", shown)
    assert outcome.status == (2 if refused else 1 if troubled else 0), outcome.output
    assert shown in outcome.output


def check_options(script):
    """Such a block names the reader's own files or needs a GPU, so it is only read."""
    for name, rest in re.findall(r"(?m)^(?:\w+=\S+ )*(?:kgen|\./run) (?!test)(\w+)([^#\n]*)", script):
        known = {"--help", *(spelling for parameter in COMMANDS[name].params for spelling in parameter.opts)}
        assert set(re.findall(r" (--[\w-]+)", rest)) <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual = page.read_text(encoding="utf-8")
    blocks = BLOCK.findall(manual)
    assert len(blocks) >= len(re.findall(r"(?m)^```\w", manual))
    # A page that gives no file of its own shows only pieces of Python, on the reader's arrays.
    whole = any(title for _, title, _ in blocks)
    for kind, title, text in blocks:
        if title:
            Path(title).write_text(text)
        elif kind in ("kgen", "yaml"):
            assert kgen.loads(text)
        elif kind == "python":
            code = compile(text, page.name, "exec")
            if whole:
                exec(code, {})
        elif kind == "sh":
            check_options(text)
        elif kind == "console":
            for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", text):
                check_command(command, shown)


@pytest.mark.parametrize(
    ("page", "words"), [("language", [*DTYPES, *FUNCTIONS, *REDUCTIONS, *MATH_MODES]), ("importers", all_importers())]
)
def test_every_word_is_documented(page, words):
    text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    assert [word for word in words if f"`{word}`" not in text and f"`{word}(" not in text] == []
