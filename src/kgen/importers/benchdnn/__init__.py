"""Reads the batch files of benchdnn's matmul driver, in old and current syntax."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

from kgen.errors import Error, Errors, Location, Unsupported
from kgen.importers.benchdnn.batch import Entry, entries
from kgen.importers.benchdnn.lowering import lower
from kgen.importers.benchdnn.tokens import Stream
from kgen.importers.benchdnn.transcripts import holds_command
from kgen.importers.collecting import collect
from kgen.importers.importer import Imported, Importer, Skipped, Source
from kgen.model.syntax import Size

# Comments and the records of a log are passed over.
_SIGN = re.compile(
    r"(?<!\S)(?:#.*|(?:onednn|dnnl)_verbose *[,;\t].*|([0-9]+x[0-9x]+:[0-9]|--batch=|--reset\b|--[sd]?dt=|--matmul\b))",
    re.IGNORECASE,
)


def import_entries(origin: Path, found: Iterable[Entry], errors: Errors) -> Imported:
    problems, skipped, lowered = [], [], functools.cache(lower)
    for entry in found:
        with errors.at(entry.at):
            try:
                if refusal := next((choice.refusal for choice in entry.choices if choice.refusal), None):
                    raise Unsupported(refusal)
                kernel, settings = lowered(entry.case)
                problems.append((kernel, Size(settings, entry.repeat, entry.comment, at=entry.at)))
            except Unsupported as refused:
                skipped.append(Skipped(entry.printed, entry.at, refused.cause, entry.repeat))
    errors.check()
    return collect(origin, problems, skipped)


def _recognises(text: str) -> bool:
    return any(match[1] for match in _SIGN.finditer(text)) or holds_command(text)


def _read(source: Source, errors: Errors) -> Imported:
    imported = import_entries(source.path, entries(Stream().read(source.path, source.text), errors), errors)
    if not imported.kernels and not imported.skipped:
        hint = "a problem looks like 64x32:32x16, and --match must let it through"
        raise Error("this file holds no problem", Location(str(source.path)), hint)
    return imported


IMPORTER = Importer("benchdnn", _recognises, _read)
