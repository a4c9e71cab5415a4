"""A file that `torch.export.save` wrote, as specs."""

import logging
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kgen.aten.cutting import Fallback, steps_of
from kgen.aten.kernels import Stretch
from kgen.aten.lowering import is_symbolic, specialised
from kgen.aten.operators import decompositions
from kgen.errors import Error, Location, cannot
from kgen.importers.importer import Imported, Skipped


def read_exported(path: Path) -> Imported:
    at = Location(str(path))
    with warnings.catch_warnings(action="ignore"):  # PyTorch's, of its own use of what it has deprecated
        program = _loaded(path).run_decompositions(decompositions())
    module = program.graph_module
    if any(is_symbolic(node.meta.get("val")) for node in module.graph.find_nodes(op="placeholder")):
        if program.example_inputs is None:
            raise Error(
                "this model has dynamic shapes, and no example of its inputs", at, "export it with fixed shapes"
            )
        module = specialised(module, program._graph_module_flat_inputs(*program.example_inputs))
    steps = steps_of(module.graph)
    counts = Counter(step.kernel for step in steps if isinstance(step, Stretch))
    kernels = tuple(replace(x, sizes=(replace(x.sizes[0], repeat=count),), at=at) for x, count in counts.items())
    left = Counter((step.name, step.reason) for step in steps if isinstance(step, Fallback) and step.is_work)
    if not kernels and not left:
        raise Error("this model computes nothing", at, "export another")
    skipped = tuple(Skipped(name, at, reason, count) for (name, reason), count in left.items())
    return Imported({path.stem: kernels}, skipped)


def _loaded(path: Path) -> Any:
    log = logging.getLogger("torch.export")
    was_disabled, log.disabled = log.disabled, True  # it logs a traceback before it raises
    try:
        with path.open("rb") as file:
            try:
                return torch.export.load(file)
            except Exception:  # a damaged archive fails in any of its readers, each in its own way
                cause = f"PyTorch {torch.__version__} cannot load this file: it is damaged, or not an exported model"
                hint = "save it again with this PyTorch's torch.export.save, from a device that is here"
                raise Error(cause, Location(str(path)), hint) from None
    except OSError as error:
        raise cannot(f"read {path}", error) from None
    finally:
        log.disabled = was_disabled
