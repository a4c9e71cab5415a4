"""Reads MIOpenDriver's and ckProfiler's convolution commands, from a list, a script or a log."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kgen.errors import Error, Errors, Location, Unsupported
from kgen.importers.collecting import collect
from kgen.importers.conv_commands import ck_profiler, miopen
from kgen.importers.conv_commands.calls import Call, Word
from kgen.importers.importer import Imported, Importer, Skipped, Source
from kgen.model.syntax import Size

_PROGRAM = re.compile(r"""(MIOpenDriver|ckProfiler)(?:\.exe)?["']?(?=[^\S\n]+[\w-])""", re.IGNORECASE)
# What MIOpen's logger puts in front of a call. A call made twice is one problem; a line written twice is two.
_LOGGED = re.compile(r"MIOpen(?:\(\w+\))?:|\[LogCmd", re.IGNORECASE)
_WORD = re.compile(r"[^\s;]+|;")
_ENDS_COMMAND = re.compile(r"#|;|\||&|\d?>")


@dataclass
class _Command:
    program: str
    words: list[Word]  # the operation, then its arguments
    at: Location
    logged: bool

    @property
    def is_convolution(self) -> bool:
        return "conv" in self.words[0].text.lower() or self.words[0].text.startswith("-")


def _commands(text: str, file: str) -> Iterator[_Command]:
    lines = text.split("\n")
    for index, line in enumerate(lines):
        for match in _PROGRAM.finditer(line.partition(" # ")[0] if not line.lstrip().startswith("#") else ""):
            if words := list(_words(lines, index, match.end(), file)):
                at = Location(file, index + 1, match.start() + 1, line)
                yield _Command(match[1].lower(), words, at, bool(_LOGGED.search(line, 0, match.start())))


def _words(lines: list[str], index: int, start: int, file: str) -> Iterator[Word]:
    """The words of one shell command, without the quotes and backslashes that flags such as -# and -$ need."""
    for number in range(index, len(lines)):
        line = lines[number]
        for match in _WORD.finditer(line, start if number == index else 0):
            if _ENDS_COMMAND.match(match[0]) or _PROGRAM.match(line, match.start()):
                return
            if text := match[0].replace("\\", "").strip("\"'"):
                yield Word(text, Location(file, number + 1, match.start() + 1, line))
        if not line.rstrip().endswith("\\"):
            return


def _recognises(text: str) -> bool:
    return bool(_PROGRAM.search(text)) and any(command.is_convolution for command in _commands(text, ""))


def _read(source: Source) -> Imported:
    calls: dict[tuple[Call, int], Size] = {}
    skipped: dict[tuple[str, int], Skipped] = {}
    others: Counter[str] = Counter()
    errors = Errors()
    for serial, command in enumerate(_commands(source.text, str(source.path)), start=1):
        operation, own = command.words[0], 0 if command.logged else serial
        if not command.is_convolution:
            if command.words[1:] and re.match(r"-|\d", command.words[1].text):
                others[operation.text] += 1
            continue
        try:
            for call in (miopen if command.program == "miopendriver" else ck_profiler).calls(command.words):
                size = calls.get((call, own), Size(call.settings(), 0, at=command.at))
                calls[call, own] = replace(size, repeat=size.repeat + 1)
        except Unsupported as refusal:
            name = " ".join(word.text for word in command.words)
            seen = skipped.get((name, own), Skipped(name, refusal.at or command.at, refusal.cause, 0))
            skipped[name, own] = replace(seen, repeat=seen.repeat + 1)
        except Error as error:
            errors.add(error, command.at)
    errors.check()
    if not calls and not skipped:
        hint = "a line looks like: MIOpenDriver convfp16 -n 64 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -F 1"
        raise Error("this file holds no convolution command", Location(str(source.path)), hint)
    if others:
        listed = ", ".join(f"{count} {name!r}" for name, count in others.items())
        warnings.warn(f"{source.path}: commands that are not convolutions are left out: {listed}", stacklevel=1)
    kernels = {kind: kind.kernel() for kind in {call.kind for call, _ in calls}}
    return collect(source.path, ((kernels[call.kind], size) for (call, _), size in calls.items()), skipped.values())


IMPORTER = Importer("conv", _recognises, _read)
