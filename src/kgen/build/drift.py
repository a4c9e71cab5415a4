"""`kgen generate`: what the output folder should hold, how it differs from that, and bringing it up to date."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kgen.build.generate import remove, source_path, stale_files, write_source
from kgen.build.lock import LOCK_NAME, Lock, format_lock, read_lock, short_digest
from kgen.build.runs import Groups
from kgen.errors import Error, Location
from kgen.files import read_if_present
from kgen.tables.targets import Target

IGNORE_NAME = ".gitignore"
_IGNORE_HEAD = "# `kgen generate --keep` writes this. The lock stands for the sources that are not named here."


@dataclass(frozen=True)
class Wanted:
    text: str
    kernel: str  # one that it computes
    kept: bool  # it must be there; any other need only be in the lock


@dataclass(frozen=True)
class Folder:
    out: Path
    target: Target
    files: Mapping[str, Wanted]
    whole: bool  # nothing was filtered out, so anything else for this target is stale
    found: Lock
    keep: tuple[str, ...]

    def is_ours(self, name: str) -> bool:
        return name.startswith(f"{self.target.name}/")


def folder_for(out: Path, target: Target, groups: Groups, whole: bool, keep: Sequence[Path]) -> Folder:
    """Without `keep`, the lock's own setting holds."""
    found = read_lock(out)
    kept = tuple(dict.fromkeys(map(_as_in_lock, keep))) or found.keep
    specs = {run.problem.at.file for group in groups.values() for run, _ in group}
    paths = {spec: f"{Path(spec).absolute().as_posix()}/" for spec in specs}
    for part in kept if keep else ():
        if not any(f"/{part}/" in path for path in paths.values()):
            raise Error(f"--keep {part} holds none of these specs", hint="give a folder or a spec among the PATHs")
    kept_specs = {spec for spec, path in paths.items() if not kept or any(f"/{part}/" in path for part in kept)}
    files = {
        source_path(target, source): Wanted(
            source.text, group[0][0].problem.program.name, any(run.problem.at.file in kept_specs for run, _ in group)
        )
        for source, group in groups.items()
    }
    return Folder(out, target, dict(sorted(files.items())), whole, found, kept)


def drift(folder: Folder) -> Iterator[str]:
    """A line for each difference. Nothing is written."""
    out, locked = folder.out, folder.found.digests
    if not (out / LOCK_NAME).exists():
        yield f"{out / LOCK_NAME}: missing"
    for at in folder.found.damage:
        yield f"{at}: not a line of a lock: {at.text[:60]}"
    for name, wanted in folder.files.items():
        content = read_if_present(out / name)
        if name not in locked:
            yield f"{out / name}: new, for {wanted.kernel}"
        elif locked[name] != short_digest(wanted.text):
            yield f"{out / name}: changed, for {wanted.kernel}"
        elif content is None and wanted.kept:
            yield f"{out / name}: missing, for {wanted.kernel}"
        elif content is not None and content.replace(b"\r\n", b"\n") != wanted.text.encode():
            yield f"{out / name}: edited, for {wanted.kernel}"
    if not folder.whole:
        return
    # Where git ignores most sources, builds and other branches leave some behind, and that is no drift.
    left = set() if folder.keep else stale_files(out, folder.target, folder.files)
    for name in sorted(left | set(filter(folder.is_ours, locked)) - folder.files.keys()):
        yield f"{out / name}: stale: no spec asks for it"
    if set(folder.keep) != set(folder.found.keep):
        yield f"{out / LOCK_NAME}: it keeps other specs"
    elif folder.keep and _ignore_lines(out) != (lines := _ignore_file(folder).splitlines()):
        yield f"{out / IGNORE_NAME}: changed: it should name {len(lines) - 4} sources"


def update(folder: Folder) -> tuple[int, int]:
    """How many sources were written, and how many removed. Only the whole of the specs changes the lock."""
    out = folder.out
    ignored = _ignore_file(folder) if folder.keep and folder.whole else None
    written = sum(write_source(out / name, wanted.text) for name, wanted in folder.files.items())
    if not folder.whole:
        return written, 0
    remove(out, stale := stale_files(out, folder.target, folder.files))
    digests = {name: value for name, value in folder.found.digests.items() if not folder.is_ours(name)}
    digests |= {name: short_digest(wanted.text) for name, wanted in folder.files.items()}
    write_source(out / LOCK_NAME, format_lock(Lock(digests, folder.keep)))
    if ignored:
        write_source(out / IGNORE_NAME, ignored)
    return written, len(stale)


def _as_in_lock(path: Path) -> str:
    """Relative, so that the lock reads the same in every checkout."""
    absolute = path.resolve()
    if absolute == Path.cwd() or not absolute.is_relative_to(Path.cwd()) or not str(path).isprintable():
        raise Error(f"--keep {path} is not below the current folder", hint="run kgen from the repository's root")
    return str(PurePosixPath(absolute.relative_to(Path.cwd())))


def _ignore_lines(out: Path) -> list[str]:
    return (read_if_present(out / IGNORE_NAME) or b"").decode("utf-8-sig", "replace").splitlines()


def _ignore_file(folder: Folder) -> str:
    before = _ignore_lines(folder.out)
    if before and before[0] != _IGNORE_HEAD:
        at = Location(str(folder.out / IGNORE_NAME))
        raise Error("--keep needs this file, and kgen did not write it", at, "move it away, or choose another --out")
    others = [line for line in before if line.startswith("!/") and not folder.is_ours(line[2:])]
    ours = [f"!/{name}" for name, wanted in folder.files.items() if wanted.kept]
    return "\n".join([_IGNORE_HEAD, "/*/*.cu", "/*/*.hip", "", *sorted({*others, *ours})]) + "\n"
