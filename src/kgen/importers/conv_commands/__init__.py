"""Reads MIOpenDriver's and ckProfiler's convolution commands, from a list, a script or a log."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from kgen.errors import Error, Errors, Location, Unsupported
from kgen.importers import shell
from kgen.importers.collecting import collect
from kgen.importers.conv_commands import ck_profiler, miopen
from kgen.importers.conv_commands.calls import Call
from kgen.importers.conv_commands.finding import Command, convolutions, holds_convolution
from kgen.importers.importer import Imported, Importer, Skipped, Source
from kgen.importers.omissions import warn_of_lines
from kgen.model.syntax import Size

_Found = tuple[Call | Skipped, Command]


def _read(source: Source, errors: Errors) -> Imported:
    problems, skipped = [], []
    counted = _counted(_calls(convolutions(source.text, str(source.path)), errors))
    errors.check()
    if not counted:
        hint = "a line looks like: MIOpenDriver convfp16 -n 64 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -F 1"
        raise Error("this file holds no convolution command", Location(str(source.path)), hint)
    kernels = {kind: kind.kernel() for kind in {call.kind for call, _, _ in counted if isinstance(call, Call)}}
    for call, command, repeat in counted:
        if isinstance(call, Skipped):
            skipped.append(replace(call, repeat=repeat))
        else:
            problems.append((kernels[call.kind], Size(call.settings(), repeat, at=command.at)))
    _warn_of_output_padding(source.path, ((call, command) for call, command, _ in counted))
    return collect(source.path, problems, skipped)


def _calls(commands: Iterable[Command], errors: Errors) -> Iterator[_Found]:
    for command in commands:
        is_miopen, is_logged = command.program == "miopendriver", command.role != "typed"
        try:
            calls = miopen.calls(command.words, is_logged) if is_miopen else ck_profiler.calls(command.words)
            yield from ((call, command) for call in calls)
        except Unsupported as refusal:
            name = " ".join(word.text for word in command.words)
            yield Skipped(name, refusal.at or command.at, refusal.cause), command
        except Error as error:
            # MIOpen's errors quote their word. Among ckProfiler's, a variable may stand for any number.
            arguments = error.cause if is_miopen else " ".join(word.text for word in command.words)
            errors.add(shell.blame_variable(error, arguments), command.at)


def _counted(found: Iterable[_Found]) -> list[tuple[Call | Skipped, Command, int]]:
    """A call made twice is one problem; a line typed twice is two. A log counts the calls of what was typed."""
    first: dict[tuple[Call | str, int], _Found] = {}
    made: dict[Call | str, int] = {}
    for serial, (call, command) in enumerate(found, start=1):
        key = call.name if isinstance(call, Skipped) else call
        first.setdefault((key, serial if command.role == "typed" else 0), (call, command))
        if command.role != "typed":
            made[key] = made.get(key, 0) + (command.role == "call")
    return [
        (call, command, made.get(key) or 1)
        for (key, serial), (call, command) in first.items()
        if not (serial and key in made)
    ]


def _warn_of_output_padding(path: Path, found: Iterable[_Found]) -> None:
    lines = [
        command.at.line
        for call, command in found
        if command.role != "typed" and isinstance(call, Call) and call.kind.transposed
        if any(axis.stride > 1 for axis in call.axes)
    ]
    warn_of_lines(path, lines, "MIOpen does not log a transposed convolution's output padding, so it is taken as 0")


IMPORTER = Importer("conv", holds_convolution, _read)
