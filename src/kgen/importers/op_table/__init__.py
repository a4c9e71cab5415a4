"""Reads the permutes in Tenstorrent's op tables: markdown, pasted from a browser, or saved from a spreadsheet."""

import functools
import string

from kgen.errors import Error, Errors, Location, Unsupported
from kgen.importers.collecting import collect
from kgen.importers.importer import Imported, Importer, Skipped, Source
from kgen.importers.op_table.permutes import permute
from kgen.importers.op_table.rows import HEADER, TENSOR, rows
from kgen.model.syntax import Axis, Input, Kernel, Name, Output, Setting, Size

DEFAULT_DTYPE = "bf16"


@functools.lru_cache(maxsize=1024)
def _kernel(dtype: str, order: tuple[int, ...]) -> Kernel:
    moved = [string.ascii_lowercase[axis] for axis in order]
    return Kernel(
        f"{dtype}_{''.join(moved)}",
        (Input("x", dtype, tuple(Axis((dim,)) for dim in sorted(moved))),),
        (Output("y", dtype, tuple(Axis((dim,)) for dim in moved), Name("x")),),
    )


def _read(source: Source, errors: Errors) -> Imported:
    problems, skipped = [], []
    for row in rows(source.text, str(source.path)):
        with errors.at(row.at):
            try:
                found = permute(row)
            except Unsupported as refusal:
                tensor = TENSOR.search(row.text)
                skipped.append(Skipped(tensor[0] if tensor else f"line {row.at.line}", row.at, refusal.cause))
                continue
            size = Size(tuple(map(Setting, string.ascii_lowercase, found.shape)), at=row.at)
            problems.append((_kernel(source.dtype or found.dtype or DEFAULT_DTYPE, found.order), size))
    errors.check()
    if not problems and not skipped:
        raise Error("this table has no rows", Location(str(source.path)), "write Tensor<[2,3,4]>, dims: [0, 2, 1]")
    return collect(source.path, problems, skipped)


IMPORTER = Importer("op-table", lambda text: bool(TENSOR.search(text) or HEADER.search(text)), _read, takes_dtype=True)
