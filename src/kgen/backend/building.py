"""Compiles a graph's kernels side by side, and writes and validates them if asked to."""

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kgen.api.arrays import kind_of
from kgen.api.call import Caller
from kgen.api.kernel import Kernel
from kgen.api.sizes import sizes_of
from kgen.aten.cutting import Fallback, Step
from kgen.aten.kernels import Stretch, sizes_in
from kgen.backend.choosing import CachedChooser
from kgen.build.workers import core_count
from kgen.check.validate import validate
from kgen.dispatch.pool import remember
from kgen.errors import Failure, Location, Unsupported, cannot
from kgen.files import write_atomically
from kgen.lang.printer import print_kernels
from kgen.model import syntax
from kgen.plan import Instance
from kgen.runtime.emulator import Emulator
from kgen.runtime.gpu import Gpu
from kgen.sources import check_kernels
from kgen.symbolic import Values
from kgen.toolchain import host
from kgen.toolchain.binary import compile_instance


@dataclass(frozen=True)
class Options:
    validate: bool = False
    specs: Path | None = None


class Builder:
    """For one graph, and all of its sets of shapes."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._callers: dict[Hashable, Caller] = {}

    def built(self, steps: Sequence[Step], device: Any) -> tuple[list[Step], Mapping[str, Kernel]]:
        """The steps, with PyTorch in place of any kernel that this GPU has no engine for, and the kernels by name."""
        specs = {step.kernel.name: step.kernel for step in steps if isinstance(step, Stretch)}
        kernels, refusals = self.kernels(specs.values(), device)
        kept: list[Step] = []
        for step in steps:
            if isinstance(step, Stretch) and step.kernel.name in refusals:
                kept += [Fallback(node, refusals[step.kernel.name]) for node in step.operators]
            else:
                kept.append(step)
        return kept, kernels

    def kernels(self, specs: Collection[syntax.Kernel], device: Any) -> tuple[dict[str, Kernel], dict[str, str]]:
        """By name, with the reasons why this GPU has no engine for the others."""
        with torch.cuda.device(device if device.type == "cuda" else -1):
            return self._kernels(specs, device) if specs else ({}, {})

    def _kernels(self, specs: Iterable[syntax.Kernel], device: Any) -> tuple[dict[str, Kernel], dict[str, str]]:
        kind = kind_of(torch.empty(0, device=device))
        assert kind
        runner, chosen, refusals = kind.runner(), {}, {}
        gpu = runner if isinstance(runner, Gpu) else None
        make = functools.partial(compile_instance, chip=gpu.target) if gpu else host.instance_library
        with _threads() as searching, _threads() as pool:
            compiles: dict[Instance, Future[Any]] = {}
            searches = {searching.submit(x[1].choice, runner, x[2]): x for x in self._problems(specs)}
            for search in as_completed(searches):
                name, caller, sizes = searches[search]
                try:
                    choice = search.result()
                except Unsupported as refusal:
                    refusals[name] = refusal.cause
                    continue
                chosen[name] = caller, choice, sizes
                compiles |= {x: pool.submit(make, x) for x in choice.instances if x not in compiles}
            for compiled in compiles.values():
                compiled.result()
        for name, (caller, choice, sizes) in chosen.items() if self._options.validate else ():
            try:
                validate(gpu or Emulator(), caller.program, choice, sizes, {})
            except Failure as failure:
                raise Failure(f"{name}: {failure.cause}", hint="the option specs writes this kernel out") from None
        return {name: Kernel(caller.program, caller) for name, (caller, _, _) in chosen.items()}, refusals

    def _problems(self, specs: Iterable[syntax.Kernel]) -> Iterator[tuple[str, Caller, Values]]:
        """A kernel that differs from one of an earlier set of shapes only in its sizes is that kernel, called again.

        Those of one set stay apart, so that each gets the instance that is best for it.
        """
        folder, seen = self._options.specs, Counter[syntax.Kernel]()
        for spec in specs:
            saved = _saved(spec, folder) if folder else spec
            seen[text := replace(spec, name="", sizes=())] += 1
            if (caller := self._callers.get(key := (text, seen[text]))) is None:
                caller = remember(self._callers, key, Caller(check_kernels([saved]).programs[0], chooser=CachedChooser))
            yield spec.name, caller, sizes_of(caller.program, {}, sizes_in(spec))


@contextlib.contextmanager
def _threads() -> Iterator[ThreadPoolExecutor]:
    """After an error or Ctrl-C, what has not begun is dropped."""
    pool = ThreadPoolExecutor(core_count())
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _saved(spec: syntax.Kernel, folder: Path) -> syntax.Kernel:
    """A kernel finds tuning tables from where its file is. Its name is a digest, so a file that is there stays."""
    path = folder / f"{spec.name}.kgen"
    try:
        if not path.exists():
            write_atomically(path, print_kernels([spec]).encode())
    except OSError as error:
        raise cannot(f"write {path}", error) from None
    return replace(spec, at=Location(str(path)))
