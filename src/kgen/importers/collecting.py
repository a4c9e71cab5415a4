"""Gathers an imported file's problems into kernels: one for each signature, with its problems as `size` lines."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from kgen.importers.importer import Imported, Skipped
from kgen.model.syntax import Kernel, Setting, Size

_STEM_LENGTH = 40
_NAME_LENGTH = 100


def collect(origin: Path, problems: Iterable[tuple[Kernel, Size]], skipped: Iterable[Skipped]) -> Imported:
    """Each kernel's name starts with the file's, so that the specs of several files can share a folder."""
    sizes: dict[Kernel, list[Size]] = {}
    for kernel, size in problems:
        sizes.setdefault(kernel, []).append(size)
    stem, kernels = _stem(origin), []
    taken: Counter[str] = Counter()
    for kernel, lines in sizes.items():
        name = f"{stem}_{kernel.name}"[:_NAME_LENGTH]
        taken[name] += 1
        name += f"_v{taken[name]}" if taken[name] > 1 else ""
        kernels.append(_with_defaults(replace(kernel, name=name, sizes=tuple(lines), at=lines[0].at)))
    return Imported({stem: tuple(sorted(kernels, key=lambda kernel: kernel.name))}, tuple(skipped))


def _stem(origin: Path) -> str:
    plain = unicodedata.normalize("NFKD", origin.stem.removesuffix(".benchdnn")).encode("ascii", "ignore").decode()
    stem = "_".join(re.findall("[A-Za-z0-9]+", plain))[:_STEM_LENGTH]
    return stem if stem[:1].isalpha() else f"imported_{stem}".rstrip("_")


def _with_defaults(kernel: Kernel) -> Kernel:
    """A scalar that has one value in all problems gets it as its default."""
    scalars = {operand.name for operand in kernel.inputs if operand.axes is None}
    everywhere: set[Setting] = set.intersection(*(set(size.settings) for size in kernel.sizes))
    shared = {setting.name: setting.value for setting in everywhere if setting.name in scalars}
    return replace(
        kernel,
        inputs=tuple(replace(operand, default=shared.get(operand.name)) for operand in kernel.inputs),
        sizes=tuple(
            replace(size, settings=tuple(setting for setting in size.settings if setting.name not in shared))
            for size in kernel.sizes
        ),
    )
