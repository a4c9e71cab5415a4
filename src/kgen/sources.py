"""Finds users' files, and reads them into programs and problems."""

import importlib.util
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kgen.engines.pins import check_schedule
from kgen.errors import Error, Location, raise_all
from kgen.importers.formats import MODEL_FORMAT, importer_for
from kgen.importers.importer import Imported, Skipped, Source
from kgen.importers.omissions import Unreadable, with_offer
from kgen.lang.checker import check_family, suggest_dtype
from kgen.lang.family import member_count
from kgen.lang.lookalikes import blame_lookalike
from kgen.lang.parser import parse
from kgen.lang.sizes import problems_of, with_unique_names
from kgen.lang.yaml_spec import parse_yaml
from kgen.model import syntax
from kgen.model.problem import Problem
from kgen.model.program import Program
from kgen.reading import MAX_SPEC_BYTES, check_problem_count, read_text, without_markup
from kgen.tables.dtypes import DTYPES

SPEC_SUFFIXES = (".kgen", ".yaml", ".yml")
_YAML_START = re.compile(r"""^[{\s"']{0,20}kernels["']?\s{0,20}:""", re.MULTILINE)


@dataclass(frozen=True)
class Library:
    programs: tuple[Program, ...]
    problems: tuple[Problem, ...]
    skipped: tuple[Skipped, ...] = ()


def spec_files(paths: Sequence[Path]) -> list[Path]:
    """The files named, and the specs in the folders named, each once and in a fixed order."""
    return list({file.resolve(): file for path in paths for file in _files_at(path)}.values())


def _files_at(path: Path) -> list[Path]:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        raise Error(f"{path} does not exist", hint="give a folder of specs, a spec, or a file to import")
    if not path.is_dir():
        return [path]
    named = (file for file in path.rglob("*") if file.suffix.lower() in SPEC_SUFFIXES and not file.is_dir())
    # What is hidden belongs to other tools: .github's workflows, .venv, an editor's locks, macOS's ._ files.
    found = sorted(file for file in named if not any(part.startswith(".") for part in file.relative_to(path).parts))
    if not found:
        hint = f"specs end in {' or '.join(SPEC_SUFFIXES)}; give another tool's file by its own name"
        raise Error(f"{path} holds no spec", hint=hint)
    return found


def load_paths(paths: Sequence[Path]) -> Library:
    """Raises one `Error` that reports what is wrong with all of the files."""
    kernels: list[syntax.Kernel] = []
    skipped: list[Skipped] = []
    errors = []
    for file in spec_files(paths):
        try:
            if file.suffix.lower() in SPEC_SUFFIXES:
                kernels += _parse_spec(read_text(file, MAX_SPEC_BYTES), str(file), file.suffix.lower() != ".kgen")
            else:
                imported = import_file(file)
                kernels += imported.kernels
                skipped += imported.skipped
        except Error as error:
            errors.append(error)
    return check_kernels(kernels, skipped, errors)


def import_file(
    path: Path, format_name: str | None = None, dtype: str | None = None, skip_unreadable: bool = False
) -> Imported:
    if format_name is None and path.suffix.lower() in SPEC_SUFFIXES:
        raise Error(f"{path} is a spec already", hint="give it to kgen build as it is")
    if dtype is not None and dtype not in DTYPES:
        raise Error(f"unknown type {dtype}", hint=suggest_dtype(dtype))
    if (format_name or path.suffix[1:]).lower() == MODEL_FORMAT:
        return _import_model(path, dtype)
    source = Source(path, without_markup(read_text(path)), dtype)
    importer = importer_for(source, format_name)
    if dtype is not None and not importer.takes_dtype:
        raise Error(f"a {importer.name} file gives its own types", Location(str(path)), "leave --dtype out")
    unreadable = Unreadable(skip_unreadable)
    try:
        imported = importer.read(source, unreadable)
    except Error as error:
        if skip_unreadable:  # nothing is left, or the file as a whole is at fault
            raise_all([*unreadable.first(), error])
        raise with_offer(error, path) if unreadable.lines else error from None
    if not skip_unreadable:
        return imported
    specs = {stem: tuple(_with_valid_sizes(kernels, unreadable)) for stem, kernels in imported.specs.items()}
    left_out = (
        Skipped(f"line {at.line}", at, f"cannot be read: {error.cause}") for error, at in unreadable.lines.values()
    )
    skipped = sorted((*left_out, *imported.skipped), key=lambda item: (item.at.file, item.at.line))
    return replace(imported, specs=specs, skipped=tuple(skipped))


def _import_model(path: Path, dtype: str | None) -> Imported:
    """It is no text, as other tools' files are, and only PyTorch can read it."""
    if dtype is not None:
        raise Error("a pt2 file gives its own types", Location(str(path)), "leave --dtype out")
    if not importlib.util.find_spec("torch"):
        raise Error("reading a pt2 file takes PyTorch", Location(str(path)), "install kgen[torch]")
    from kgen.aten.exported import read_exported

    return read_exported(path)


def _with_valid_sizes(kernels: Iterable[syntax.Kernel], unreadable: Unreadable) -> Iterator[syntax.Kernel]:
    """Some faults of a line, such as a filter larger than its image, show only when its kernel is checked."""
    for kernel in kernels:
        valid: list[syntax.Size] = []
        try:
            check_kernels([kernel])
            valid += kernel.sizes
        except Error:
            for size in kernel.sizes:
                with unreadable.at(size.at):
                    check_kernels([replace(kernel, sizes=(size,))])
                    valid.append(size)
        if valid or not kernel.sizes:
            yield replace(kernel, sizes=tuple(valid))


def load_text(text: str) -> Library:
    """Of a spec in either spelling."""
    if len(text) > MAX_SPEC_BYTES:
        raise Error(f"the text is larger than {MAX_SPEC_BYTES >> 20} MiB", hint="split it")
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    return check_kernels(_parse_spec(text, "<text>", is_yaml=bool(_YAML_START.search(text))))


def _parse_spec(text: str, file: str, is_yaml: bool) -> list[syntax.Kernel]:
    parser, text = parse_yaml if is_yaml else parse, without_markup(text)
    try:
        kernels = parser(text, file)
    except Error as error:
        raise blame_lookalike(error, text, file, parser) from None
    if not kernels:
        raise Error("this spec holds no kernel", Location(file), "add one, or remove the file")
    return kernels


def check_kernels(
    kernels: Sequence[syntax.Kernel], skipped: Iterable[Skipped] = (), earlier_errors: Iterable[Error] = ()
) -> Library:
    total = 0
    for kernel in kernels:
        total += member_count(kernel) * max(1, len(kernel.sizes))
        check_problem_count(total, kernel.at)
    programs: dict[str, Program] = {}
    problems, errors = [], list(earlier_errors)
    for kernel in kernels:
        try:
            for program in check_family(kernel):
                if (first := programs.setdefault(program.name, program)) is not program:
                    raise Error(
                        f"two kernels are called {program.name}", kernel.at, f"the other is at {first.kernel.at}"
                    )
                for line in program.kernel.schedules:
                    check_schedule(line)
                problems += problems_of(program)
        except Error as error:
            errors.append(error)
    raise_all(errors)
    return Library(tuple(programs.values()), tuple(problems), tuple(with_unique_names(skipped)))
