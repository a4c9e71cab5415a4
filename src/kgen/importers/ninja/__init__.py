"""Reads the ninja log of a Composable Kernel build: each instance object's name says what it computes, and how."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator

from kgen.errors import Error, Errors, Location, suggest
from kgen.importers.importer import Imported, Importer, Source
from kgen.importers.ninja import convolutions, products, reductions
from kgen.importers.ninja.members import Member, declarations
from kgen.importers.ninja.names import Name

_FIRST_VERSION = 5
_HEADER = re.compile(r"""^[\t ,;"']*#[^\S\n]*ninja[^\S\n]+log[^\S\n]+v(\d{1,9})\b""", re.IGNORECASE | re.MULTILINE)
# Start, end, modification time, path and hash. A spreadsheet may have changed the separators and the long numbers.
_ENTRY = re.compile(
    r"""(?:"?\d[\d.]*(?:[eE]\+\d+)?"?[\s,;]+){3}"?(?P<path>[^\s,;"][^\t]*?)(?<![\s,;"])"?[\s,;]+"?[\da-fA-F][\w.+]*"?[\s,;]*"""
)
_COMMENT = re.compile(r"#+(\s|$)")  # a spreadsheet's #N/A is none
_MAX_LINE = 8192
_FOREIGN = "an object outside the instance library"
_OBJECT = re.compile(r"\.(o|obj)$")
_INSTANCE = re.compile(r"(?:^|/)tensor_operation_instance/gpu/(\w+)/(?:.*/)?([^/]*?)(?:\.cpp|\.hip)?\.(?:o|obj)$")
_READERS: dict[str, Callable[[Name], Iterable[Member]]] = {
    **convolutions.READERS,
    **products.READERS,
    **reductions.READERS,
}


def _recognises(text: str) -> bool:
    return bool(_HEADER.search(text, 0, 4096))


def _entries(source: Source, errors: Errors) -> Iterator[tuple[str, Location]]:
    """The path of every line that records one. What stands above the header is a title."""
    file, header = str(source.path), _HEADER.search(source.text)
    start = source.text.count("\n", 0, header.start()) if header else 0
    for number, line in enumerate(source.text.split("\n")[start:], start=start + 1):
        at, text = Location(file, number, 1, line), line.strip(" \t,;")
        if version := _HEADER.match(line):
            if int(version[1]) < _FIRST_VERSION:
                raise Error(f"this is a ninja log of version {version[1]}", at, f"kgen reads {_FIRST_VERSION} and up")
        elif len(text) <= _MAX_LINE and (entry := _ENTRY.fullmatch(text)):
            yield entry["path"], Location(file, number, line.index(entry["path"]) + 1, line)
        elif text.strip(',;"\t ') and not _COMMENT.match(text):
            hint = "one has a start, an end, a time, a path and a hash"
            errors.add(Error("this is not an entry of a ninja log", hint=hint), at)


def _members(path: str, at: Location) -> list[Member] | str:
    """What an entry stands for, or why it stands for nothing."""
    path = path.lower().replace("\\", "/")
    if found := _INSTANCE.search(path):
        family, stem = found.groups()
        if family not in _READERS:
            raise Error(f"unknown family {family}", at, suggest(family, _READERS))
        name = Name(family, stem, at)
        members = list(_READERS[family](name))
        name.finish()
        return members
    if re.search(r"\.(o|obj)[\s,;]", path):
        raise Error("there is more than a hash after this path", at, "an entry has five fields")
    if path.endswith((".a", ".lib", ".so", ".dll")):
        return "an archive of other objects"
    if not _OBJECT.search(path):
        return "a stamp or another product of the build, not an object"
    if "library/src/utility/" in path:
        return "a host utility, which holds no kernel"
    return _FOREIGN


def _read(source: Source, errors: Errors) -> Imported:
    objects: dict[str, list[Member] | str] = {}
    for path, at in _entries(source, errors):
        if path not in objects:  # a rebuild appends the same path again
            with errors.at(at):
                objects[path] = _members(path, at)
    errors.check()
    specs, names = declarations(member for found in objects.values() if isinstance(found, list) for member in found)
    if not specs:
        hint = "kgen reads the objects under tensor_operation_instance/gpu"
        raise Error("this log records no instance of Composable Kernel", Location(str(source.path)), hint)
    if foreign := [path for path, found in objects.items() if found == _FOREIGN]:
        what = f"{len(foreign)} objects outside the instance library are left out, such as {foreign[0]!r}"
        warnings.warn(f"{source.path}: {what}", stacklevel=1)
    report = {
        path: {"kernels": [], "reason": found}
        if isinstance(found, str)
        else {"kernels": [names[member.identity] for member in found], "reason": None}
        for path, found in objects.items()
    }
    return Imported(specs, report={"objects": report})


IMPORTER = Importer("ninja", _recognises, _read)
