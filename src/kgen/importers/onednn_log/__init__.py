"""Reads the matmuls that an ONEDNN_VERBOSE log executed. Its fields are benchdnn's options, spelled a little apart."""

import csv
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from kgen.errors import Error, Errors, Location
from kgen.importers.benchdnn import import_entries
from kgen.importers.benchdnn.batch import Entry, shapes_of
from kgen.importers.benchdnn.options import Choice, choices
from kgen.importers.importer import Imported, Importer, Source
from kgen.importers.omissions import warn_of_lines
from kgen.importers.onednn_log import spellings
from kgen.reading import check_problem_count

_MARK = re.compile(r"(?:onednn|dnnl)_verbose,", re.IGNORECASE)
# A log is a table, and a spreadsheet saves it with its own separator and quotes.
_RESAVED = re.compile(
    r"""^ *"?(?:onednn|dnnl)_verbose(?:,(?= )|(?=[^,])"? *([,;\t]))[ "]*(?:v?[0-9]|exec|primitive).*""",
    re.IGNORECASE | re.MULTILINE,
)
_EXECUTION = re.compile(
    rf"{_MARK.pattern}(?:v[0-9]+,)?(?:[0-9.]+,)?(?:(primitive|graph|ukernel),)?exec(?::external)?,[^,]*,(\w+),(.*)",
    re.IGNORECASE,
)
_LOOKALIKE = re.compile(
    rf"{_MARK.pattern}(?:[^,]*,){{0,3}}exec(?:,|\s*$)|\bexec\W.{{0,40}}\bmatmul\W.{{0,200}}src[:_]", re.IGNORECASE
)
_TENSOR = re.compile(r"(src|wei|bia|dst)[:_](\w+):(\w*):(\w+):([\w*]*):(?:([0-9x]*):)?\S*?(?:_mask([0-9]+))?")
_TAGS = {"src": "stag", "wei": "wtag", "dst": "dtag"}
_FIELDS = "implementation, propagation kind, tensors, attributes, auxiliary, problem, time"


def _read(source: Source, errors: Errors) -> Imported:
    calls: Counter[tuple[str, str, str]] = Counter()
    places: dict[tuple[str, str, str], Location] = {}
    for rest, at in _matmuls(source):
        fields = rest.split(",")
        if len(fields) < 7:  # without the comma before the time, the last size may have lost digits
            errors.add(Error("this line is cut short", hint=f"after matmul come: {_FIELDS}"), at)
            continue
        call = (fields[2].strip(), fields[3].strip(), fields[5].strip())
        calls[call] += 1
        places.setdefault(call, at)
        check_problem_count(len(calls), at)
    entries = []
    for call, count in calls.items():
        with errors.at(places[call]):
            entries.append(_entry(*call, places[call], count))
    imported = import_entries(source.path, _merged(entries), errors)
    if not entries:
        hint = "run with ONEDNN_VERBOSE=1, and keep the lines that hold both exec and matmul"
        raise Error("this log executes no matmul", Location(str(source.path)), hint)
    return imported


def _matmuls(source: Source) -> Iterator[tuple[str, Location]]:
    """What follows the word matmul in each record. Threads may print several records on one line."""
    omitted: dict[str, list[int]] = defaultdict(list)
    for number, line in enumerate(_RESAVED.sub(_as_printed, source.text).split("\n"), start=1):
        if "exec" not in line.lower():
            continue
        starts = [0, *(mark.start() for mark in _MARK.finditer(line)), len(line)]
        for start, end in itertools.pairwise(starts):
            if match := _EXECUTION.match(line, start, end):
                kind = (match[2] if (match[1] or "primitive").lower() == "primitive" else match[1]).lower()
                if kind == "matmul":
                    yield match[3], Location(str(source.path), number, start + 1, line)
                else:
                    omitted[f"{kind} is not a matmul primitive, and is left out"].append(number)
            elif _LOOKALIKE.search(line, start, end):
                omitted["this looks like part of an exec line, and is left out"].append(number)
    for message, numbers in omitted.items():
        warn_of_lines(source.path, numbers, message)


def _as_printed(row: re.Match[str]) -> str:
    (cells,) = csv.reader([row[0][: csv.field_size_limit()]], delimiter=row[1] or ",", skipinitialspace=True)
    return ",".join(cell.strip() for cell in cells)


def _merged(entries: list[Entry]) -> list[Entry]:
    """Calls that differ only in what has no bearing on the result, such as the scratchpad, are equal too."""
    merged: dict[object, Entry] = {}
    for entry in entries:
        first = merged.get(key := entry.meaning)
        merged[key] = replace(first, repeat=first.repeat + entry.repeat) if first else entry
    return list(merged.values())


def _entry(tensors: str, attributes: str, problem: str, at: Location, count: int) -> Entry:
    chosen = [*_tensors(tensors), *itertools.starmap(_option, spellings.attributes(attributes))]
    printed = " ".join([*(choice.text for choice in chosen if choice.text), problem])
    if "*" in problem:
        refusal = Choice(problem, refusal=f"the log does not hold the run-time sizes of {problem}")
        return Entry(printed, (*chosen, refusal), ((), ()), at, count)
    shapes, refusals = shapes_of(spellings.problem(problem.lower()))
    return Entry(printed, (*chosen, *refusals), shapes, at, count)


def _option(name: str, value: str) -> Choice:
    option = choices(f"--{name}={value}")
    return option[1][0] if option else Choice()


def _tensors(text: str) -> Iterator[Choice]:
    found = {match[1]: match for match in map(_TENSOR.fullmatch, text.split()) if match}
    if len(found) != len(text.split()) or not found.keys() >= _TAGS.keys():
        raise Error("cannot read this line's tensors", hint="src, wei and dst each look like src:f16::blocked:ab::f0")
    yield _option("dt", ":".join(found[name][2] for name in _TAGS))
    strides = []
    for name, option in _TAGS.items():
        flags, kind, tag, gaps = found[name].group(3, 4, 5, 6)
        if kind == "sparse":
            yield _option("encoding", tag or kind)
        # With the flag `a`, the caller left the layout to oneDNN.
        is_given = kind == "blocked" and "a" not in flags and tag != "*"
        strides.append(gaps if is_given and gaps and tag.islower() else "")
        yield _option(option, tag if is_given and not strides[-1] else "")
    if any(strides):
        yield _option("strides", ":".join(strides))
    if (bias := found.get("bia")) and bias[2] != "undef":
        yield _option("bia-dt", bias[2])
        yield _option("bia_mask", bias[7] or "")


IMPORTER = Importer("onednn-log", lambda text: bool(_MARK.search(text) or _RESAVED.search(text)), _read)
