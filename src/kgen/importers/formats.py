"""Finds the importers, and the one that a file needs."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from kgen import importers
from kgen.errors import Error, Location, suggest
from kgen.importers.importer import Importer, Source

MODEL_FORMAT = "pt2"  # it is no text, and so has no `Importer`
_START_LENGTH = 1 << 20


@functools.cache
def all_importers() -> Mapping[str, Importer]:
    names = (module.name for module in pkgutil.iter_modules(importers.__path__))
    modules = (importlib.import_module(f"{importers.__name__}.{name}") for name in names)
    return {module.IMPORTER.name: module.IMPORTER for module in modules if hasattr(module, "IMPORTER")}


def importer_for(source: Source, name: str | None = None) -> Importer:
    """The importer of that name, or else the one that recognises the text."""
    known = all_importers()
    if name is not None:
        if name.lower() not in known:
            raise Error(f"unknown format {name}", hint=suggest(name, [*known, MODEL_FORMAT]))
        return known[name.lower()]
    # The start of a file nearly always tells, and spares scanning a long log once for every format.
    start = source.text[: source.text.find("\n", _START_LENGTH) + 1 or None]
    found = [importer for importer in known.values() if importer.recognises(start)]
    if not found and len(start) < len(source.text):
        found = [importer for importer in known.values() if importer.recognises(source.text)]
    if len(found) == 1:
        return found[0]
    at = Location(str(source.path))
    if found:
        names = " and ".join(importer.name for importer in found)
        raise Error(f"the file reads as both {names}", at, "choose one with kgen import --from")
    hint = f"a spec ends in .kgen or .yaml; kgen import --from takes {', '.join([*known, MODEL_FORMAT])}"
    raise Error("the file is in no format that kgen knows" if source.text.strip() else "the file is empty", at, hint)
