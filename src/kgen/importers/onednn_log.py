"""Reads the matmuls that an ONEDNN_VERBOSE log executed. Its fields are benchdnn's options, spelled a little apart."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from kgen.errors import Error, Errors, Location
from kgen.importers.benchdnn import import_entries, values
from kgen.importers.benchdnn.batch import Entry
from kgen.importers.benchdnn.options import Choice, choices
from kgen.importers.importer import Imported, Importer, Source
from kgen.reading import check_problem_count

_MARK = re.compile(r"(?:onednn|dnnl)_verbose,", re.IGNORECASE)
_EXECUTION = re.compile(
    rf"{_MARK.pattern}(?:v[0-9]+,)?(?:[0-9.]+,)?(?:primitive,)?exec(?::external)?,[^,]*,(\w+),(.*)", re.IGNORECASE
)
_TENSOR = re.compile(r"(src|wei|bia|dst)[:_](\w+):(\w*):(\w+):([\w*]*):(?:([0-9x]*):)?\S*?(?:_mask([0-9]+))?")
_TAGS = {"src": "stag", "wei": "wtag", "dst": "dtag"}
_FIELDS = "implementation, propagation kind, tensors, attributes, auxiliary, problem, time"


def _read(source: Source) -> Imported:
    calls: Counter[tuple[str, str, str]] = Counter()
    others: Counter[str] = Counter()
    places: dict[tuple[str, str, str], Location] = {}
    errors = Errors()
    for number, line in enumerate(source.text.split("\n"), start=1):
        if not (match := _EXECUTION.search(line)):
            continue
        if match[1].lower() != "matmul":
            others[match[1]] += 1
            continue
        fields, at = match[2].split(","), Location(str(source.path), number, match.start() + 1, line)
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
    if others:
        listed = ", ".join(f"{count} {name}" for name, count in others.items())
        warnings.warn(f"{source.path}: primitives other than matmul are left out: {listed}", stacklevel=1)
    return imported


def _merged(entries: list[Entry]) -> list[Entry]:
    """Calls that differ only in what has no bearing on the result, such as the scratchpad, are equal too."""
    merged: dict[object, Entry] = {}
    for entry in entries:
        key = (entry.shapes, *((c.setting, c.refusal) for c in entry.choices if c.setting or c.refusal))
        first = merged.get(key)
        merged[key] = replace(first, repeat=first.repeat + entry.repeat) if first else entry
    return list(merged.values())


def _entry(tensors: str, attributes: str, problem: str, at: Location, count: int) -> Entry:
    chosen = [*_tensors(tensors), *map(_attribute, attributes.split())]
    printed = " ".join([*(choice.text for choice in chosen if choice.text), problem])
    if "*" in problem:
        refusal = Choice(problem, refusal=f"the log does not hold the run-time sizes of {problem}")
        return Entry(printed, (*chosen, refusal), ((), ()), at, count)
    return Entry(printed, tuple(chosen), values.dimensions(problem), at, count)


def _option(name: str, value: str) -> Choice:
    option = choices(f"--{name}={value}")
    return option[1][0] if option else Choice()


def _attribute(text: str) -> Choice:
    name, _, value = text.partition(":")
    return _option({"attr-acc": "attr-acc-mode"}.get(name, name), re.sub(r"(?<=[0-9])e\+", "e", value))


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


IMPORTER = Importer("onednn-log", lambda text: bool(_MARK.search(text)), _read)
