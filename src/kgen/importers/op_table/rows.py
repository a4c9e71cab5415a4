"""Finds the rows of an op table.

Rows are told by what they hold and not by their columns. So every separator reads alike, and so does a table that
lost a header cell when it was pasted.
"""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from kgen.errors import Error, Location
from kgen.reading import MAX_PROBLEMS, check_problem_count

TENSOR = re.compile(r"tensor\s{0,4}<\s{0,4}(?:\[([^\[\]<>]*)\]|([0-9?][^\[\]<>]*))\s{0,4}>", re.IGNORECASE)
HEADER = re.compile(r"input[ _](variations|shapes)", re.IGNORECASE)
_OP = re.compile(r"\b(stablehlo\.|ttnn\.|aten\.|aten::)(\w+)", re.IGNORECASE)
_ARGUMENT = r"(?:dims|permutation|dim[01])\s*[:=]"
_CONTINUATION = re.compile(rf"\s*(?:list\[int\] |int )?{_ARGUMENT}", re.IGNORECASE)
_PART_OF_A_ROW = re.compile(rf"tensor\s*[<\[]|\b{_ARGUMENT}", re.IGNORECASE)
_ROW_START = re.compile(r"""[\s|"]*(?:[0-9]+|ttnn\.\w+)[" ]*[|,;\t][\s|,;"]*[^\s|,;"]""", re.IGNORECASE)
_TITLE = re.compile(r"""[\s#"*,;]*((?:stablehlo|ttnn|aten)\.\w+)[\w.:?]*[\s"*,;]*""", re.IGNORECASE)
MAX_ROW_LENGTH = 10_000


@dataclass(frozen=True)
class Row:
    text: str
    title: str | None  # the op that the heading above it names
    at: Location

    @property
    def ops(self) -> list[str]:
        """The ops that it is said to be. A Torch name is only its origin, and counts where nothing else is said."""
        named = [f"{dialect.rstrip('.:')}.{op}".lower() for dialect, op in _OP.findall(self.text)]
        return [*filter(None, [self.title]), *(op for op in named if not op.startswith("aten."))] or named


def rows(text: str, file: str) -> Iterator[Row]:
    lines_with_tensors = itertools.islice(re.finditer(r"(?i)tensor<.*", text), MAX_PROBLEMS + 1)
    # No form takes 100 lines for a row, so more lines than that are too many as well.
    check_problem_count(max(sum(1 for _ in lines_with_tensors), text.count("\n") // 100), Location(file))
    return (_objects if re.match(r"\s*\[\s*\{", text) else _lines)(text, file)


def _lines(text: str, file: str) -> Iterator[Row]:
    lines, title, in_table = text.split("\n"), None, False
    for index, line in enumerate(lines):
        if not line or (in_table and _CONTINUATION.match(line)):
            continue
        if len(line) > MAX_ROW_LENGTH:
            raise Error(
                f"this line is longer than {MAX_ROW_LENGTH:,} characters",
                Location(file, index + 1),
                "put each row on a line of its own",
            )
        if part := _PART_OF_A_ROW.search(line) or (in_table and _ROW_START.match(line)):
            # A cell's <br> may have become a line break.
            rest = itertools.takewhile(_CONTINUATION.match, lines[index + 1 : index + 3])
            yield Row(" ".join([line, *rest]), title, Location(file, index + 1, part.start() + 1, line))
            in_table = True
        elif heading := _TITLE.fullmatch(line):
            title, in_table = heading[1].lower(), False
        elif HEADER.search(line):
            in_table = True


def _objects(text: str, file: str) -> Iterator[Row]:
    """The JSON twin of a TTNN table."""
    starts = (number for number, line in enumerate(text.split("\n"), start=1) if '"name"' in line)
    try:
        for item in json.loads(text):
            arguments = (f"{key}: {value}" for key, value in item["attributes"].items())
            cells = [item["name"], *item["input_shapes"], *arguments, *item["output_shapes"]]
            yield Row(" | ".join(cells), None, Location(file, next(starts, 1)))
    except json.JSONDecodeError as error:
        raise Error(
            f"this is not JSON: {error.msg}", Location(file, error.lineno, error.colno), "check that the file is whole"
        ) from None
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError):
        hint = "each op has a name, input_shapes, attributes and output_shapes"
        raise Error("this is not a list of TTNN ops", Location(file), hint) from None
