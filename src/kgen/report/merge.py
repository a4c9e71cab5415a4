"""Joins the shards of one build."""

from collections.abc import Sequence
from pathlib import Path

from kgen.build.results import Paragraphs, overall
from kgen.errors import Error
from kgen.report.reading import Results, Row, read_results


def merge(paths: Sequence[Path]) -> Results:
    """As one unsharded build would have written them. Raises `Error` unless they are all the shards of one build."""
    parts = {path: read_results(path) for path in dict.fromkeys(paths)}
    _check_together(parts)
    pieces: dict[str, list[Row]] = {}
    for part in parts.values():
        for problem in part["problems"]:
            pieces.setdefault(problem["name"], []).append(problem)
    paragraphs, first = Paragraphs(), next(iter(parts.values()))
    instances = sorted((x for part in parts.values() for x in part["instances"]), key=lambda x: x["name"])
    return {
        **{key: first[key] for key in ("target", "device", "specs")},
        "shard": None,
        "problems": sorted(map(_joined, pieces.values()), key=_place),
        "instances": [instance | {"text": paragraphs.add(instance["text"])} for instance in instances],
        "paragraphs": paragraphs.texts,
    }


def _joined(pieces: list[Row]) -> Row:
    """A problem with several instances may have run in several shards."""
    if len(pieces) == 1:
        return pieces[0]
    runs = sorted((run for piece in pieces for run in piece["runs"]), key=lambda run: run["instance"] or "")
    return overall(pieces) | {"runs": runs}


def _place(problem: Row) -> tuple[str, str, str]:
    file, _, line = problem["source"].rpartition(":")
    return file, line.zfill(12), problem["name"]


def _check_together(parts: dict[Path, Results]) -> None:
    shards = {path: part["shard"] or {"index": 1, "count": 1} for path, part in parts.items()}
    (first_path, first), *others = parts.items()
    count = shards[first_path]["count"]
    for path, part in others:
        for key in ("target", "device"):
            if part[key] != first[key]:
                raise Error(
                    f"{path} is for the {key} {part[key]}, and {first_path} for {first[key]}", hint="report them apart"
                )
        if part["specs"] != first["specs"]:
            hint = "build every shard from one commit, with the same paths and options"
            raise Error(f"{path} is from other specs than {first_path}, or from another version of kgen", hint=hint)
        if shards[path]["count"] != count:
            raise Error(
                f"{path} is one of {shards[path]['count']} shards, and {first_path} one of {count}",
                hint="give the shards of one build",
            )
    seen: dict[int, Path] = {}
    for path, shard in shards.items():
        if (earlier := seen.setdefault(shard["index"], path)) != path:
            raise Error(f"{earlier} and {path} are both shard {shard['index']}/{count}", hint="give each once")
    if missing := [f"{index}/{count}" for index in range(1, count + 1) if index not in seen]:
        named = ", ".join(missing[:20]) + (", ..." if len(missing) > 20 else "")
        raise Error(f"missing shard{'s' * (len(missing) > 1)}: {named}", hint="give the results of every shard")
