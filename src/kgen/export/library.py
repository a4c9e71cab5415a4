"""Writes the library's folder. docs/export.md describes it."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kgen.build.tasks import Tracker, program_of, raise_if_fatal
from kgen.build.workers import run_tasks
from kgen.dispatch.library import variants_of
from kgen.emit.templates import render
from kgen.errors import Error, Failure, Unsupported, cannot
from kgen.export.plans import image_name, kernel_source
from kgen.export.signature import Signature, signature_of
from kgen.files import clear_partials, write_atomically
from kgen.model import syntax
from kgen.model.problem import Ranges
from kgen.sources import Library
from kgen.symbolic import Values
from kgen.tables.targets import RUNS_BINARIES_OF, Target
from kgen.toolchain.binary import compile_instance

FORMAT = 1
_MARK = "Written by kgen export"
_LIMIT_S = 3600  # for all the instances of one kernel


@dataclass(frozen=True)
class Export:
    name: str
    targets: tuple[Target, ...]
    tuned: bool = True


@dataclass(frozen=True)
class Part:
    source: str
    images: dict[str, bytes]


def export(library: Library, settings: Export, out: Path, jobs: int, track: Tracker) -> int:
    """Returns the number of instances. Nothing is written unless every kernel can be exported."""
    signatures = [signature_of(program, settings.name) for program in library.programs]
    _check(library, settings, signatures)
    _check_ours([out / "CMakeLists.txt", out / "include" / f"{settings.name}.h"])
    tasks = [
        (
            program.kernel,
            [(problem.sizes, problem.ranges) for problem in library.problems if problem.program is program],
        )
        for program in library.programs
    ]
    done = run_tasks(functools.partial(_part, settings), tasks, jobs, _LIMIT_S)
    parts = {kernel.name: raise_if_fatal(part) for (kernel, _), part in track("exporting", done, len(tasks))}
    if troubles := [
        f"{kernel.at}: {kernel.name}: {x}" for kernel, _ in tasks if isinstance(x := parts[kernel.name], Error)
    ]:
        raise Failure("\n".join(troubles))
    _write(out, files_of(settings, signatures, [parts[program.name] for program in library.programs]))
    return len({name for part in parts.values() for name in part.images})


def _check(library: Library, settings: Export, signatures: Sequence[Signature]) -> None:
    if not re.fullmatch(r"[A-Za-z]\w{0,63}", settings.name, re.ASCII) or settings.name.lower().startswith("kgen"):
        hint = "use up to 64 letters, digits and _, starting with a letter and not with kgen"
        raise Error(f"a library cannot be called {settings.name!r}", hint=hint)
    if len({target.dialect for target in settings.targets}) > 1:
        raise Error("one library cannot serve both CUDA and HIP", hint="export twice, to two folders")
    for item in library.skipped:
        raise Unsupported(f"{item.name}: {item.reason}", item.at, "leave it out with --only")
    if not signatures:
        raise Error("there is no kernel to export", hint="`kgen list` says why each problem is unsupported")
    functions = [signature.function + suffix for signature in signatures for suffix in ("", "_workspace_size")]
    own = [f"{settings.name}_{word}" for word in ("status", "status_text")]
    for function, count in Counter([*functions, *own]).items():
        if count > 1:
            raise Error(f"the library would have {function} twice", hint="rename the kernel")


def _part(settings: Export, task: tuple[syntax.Kernel, list[tuple[Values, Ranges]]]) -> Part:
    program = program_of(task[0])
    listed, ranges = zip(*task[1], strict=True)
    variants = [x for target in settings.targets for x in variants_of(program, listed, target, settings.tuned, ranges)]
    instances = {instance.name: instance for variant in variants for instance in variant.choice.instances}
    images = {image_name(name): compile_instance(instance).path.read_bytes() for name, instance in instances.items()}
    return Part(kernel_source(settings.name, program, signature_of(program, settings.name), variants), images)


def files_of(settings: Export, signatures: Sequence[Signature], parts: Sequence[Part]) -> dict[str, str]:
    dialect, name = settings.targets[0].dialect, settings.name
    targets = [target.name for target in settings.targets]
    borrowed = {chip: target for chip, target in RUNS_BINARIES_OF.items() if target in targets and chip not in targets}
    context = {"library": name, "dialect": dialect, "targets": targets, "borrowed": borrowed}
    sources = {
        f"src/{file}": render(f"export/{file}", **context) for file in ("runtime.h", "dispatch.c", f"{dialect}.c")
    }
    for index, (signature, part) in enumerate(zip(signatures, parts, strict=True)):
        sources[f"src/kernels/{index}{signature.function.removeprefix(name)[:100]}.c"] = part.source
        for image, content in part.images.items():
            lines = [",".join(map(str, content[start : start + 28])) for start in range(0, len(content), 28)]
            sources[f"src/images/{image}.c"] = render("export/image.c", library=name, image=image, lines=lines)
    files = {f"include/{name}.h": render("export/library.h", signatures=signatures, **context), **sources}
    banner = f"{_MARK}, format {FORMAT}. The next export replaces it."
    cmake = render("export/CMakeLists.txt", sources=[file for file in sources if file.endswith(".c")], **context)
    return {
        "CMakeLists.txt": f"# {banner}\n{cmake}",
        **{file: f"/* {banner} */\n{text}" for file, text in files.items()},
    }


def _is_ours(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _MARK.encode() in file.readline(200)
    except OSError:
        return False


def _check_ours(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.exists() and not _is_ours(path):
            raise Error(f"{path} exists, and kgen did not write it", hint="export to a folder of its own")


def _write(out: Path, files: dict[str, str]) -> None:
    """Files that have not changed keep their times, so that CMake does not build them again."""
    contents = {out / file: text.encode() for file, text in files.items()}
    _check_ours(list(contents))
    try:
        for path, content in contents.items():
            clear_partials(path.parent)
            if not path.is_file() or path.read_bytes() != content:
                write_atomically(path, content)
        for pattern in ("include/*.h", "src/*.c", "src/kernels/*.c", "src/images/*.c"):
            for path in out.glob(pattern):
                if path not in contents and _is_ours(path):
                    path.unlink()
    except OSError as error:
        raise cannot(f"write to {out}", error) from None
