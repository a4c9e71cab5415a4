"""Reads a results file, and refuses one that does not have the form that `kgen build` writes."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kgen.build.results import FORMAT, STATUSES
from kgen.errors import Error, Location
from kgen.reading import read_text

Results = dict[str, Any]
Row = dict[str, Any]
_Test = Callable[[Any], bool]
_HINT = "give files that `kgen build --json` or `kgen bench --json` wrote"
_MAX_BYTES = 1 << 30


def _text(value: Any) -> bool:
    return isinstance(value, str)


def _number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e30 and math.isfinite(value)


def _list(value: Any) -> bool:
    return isinstance(value, list)


def _optional(test: _Test) -> _Test:
    return lambda value: value is None or test(value)


def _shard(value: Any) -> bool:
    numbers = [value.get("index"), value.get("count")] if isinstance(value, dict) else [None]
    return all(type(number) is int for number in numbers) and 1 <= value["index"] <= value["count"] <= 1 << 16


def _each(test: _Test, *names: str) -> dict[str, _Test]:
    return dict.fromkeys(names, _optional(test))


_RUN = {
    "status": lambda value: value in STATUSES,
    **_each(_text, "instance", "schedule", "reason", "checked_on", "checked_size", "peer"),
    **_each(_number, "error", "time_us", "floor_us", "peer_us"),
}
_PROBLEM = {
    **_RUN,
    "name": _text,
    "repeat": _number,
    "source": _text,
    **_each(_text, "kernel", "kind"),
    **_each(_number, "flops", "bytes"),
    **_each(_list, "runs"),
}
_INSTANCE = {
    "name": _text,
    **_each(_text, "engine", "schedule"),
    **_each(_number, "compile_s", "registers", "spill_bytes"),
    **_each(_list, "text"),
}
_FILE = {
    "target": _text,
    "problems": _list,
    "instances": _list,
    **_each(_text, "device", "specs"),
    **_each(_shard, "shard"),
    **_each(lambda value: _list(value) and all(map(_text, value)), "paragraphs"),
}


def read_results(path: Path) -> Results:
    """With null for each field that the file may leave out, and each instance's `text` as a string."""
    text = read_text(path, _MAX_BYTES)
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        at = Location(str(path), error.lineno, error.colno, text.split("\n")[error.lineno - 1])
        raise Error(f"this is not JSON, or it was cut short: {error.msg}", at, _HINT) from None
    except (RecursionError, ValueError):
        content = None

    def checked(item: Any, tests: Mapping[str, _Test], where: str) -> Row:
        if not isinstance(item, dict):
            raise Error(f"{path}: {where} is not an object", hint=_HINT)
        for name, test in tests.items():
            if not test(item.setdefault(name, None)):
                raise Error(f"{path}: the {name} of {where} cannot be {json.dumps(item[name])[:60]}", hint=_HINT)
        return item

    version = checked(content, {"format": _number}, "the file")["format"]
    if version != FORMAT:
        raise Error(f"{path} is of format {version}, and this kgen reads {FORMAT}", hint="upgrade kgen")
    results = checked(content, _FILE, "the file")
    for number, problem in enumerate(results["problems"], start=1):
        checked(problem, _PROBLEM, f"problem {number}")
        problem["runs"] = [checked(run, _RUN, f"a run of problem {number}") for run in problem["runs"] or ()]
    paragraphs = dict(enumerate(results.pop("paragraphs") or ()))
    for number, instance in enumerate(results["instances"], start=1):
        indices = checked(instance, _INSTANCE, f"instance {number}")["text"] or ()
        if not all(type(index) is int and index in paragraphs for index in indices):
            raise Error(f"{path}: the text of instance {number} names a paragraph that the file lacks", hint=_HINT)
        instance["text"] = "\n\n".join(paragraphs[index] for index in indices)
    return results
