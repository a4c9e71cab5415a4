"""What every map kernel does with one run: fetch its operands, then compute and store its results."""

from collections.abc import Mapping
from dataclasses import dataclass

from kgen.emit.expression import vector_code
from kgen.engines.maps.accessors import Accessors, Run
from kgen.model.graph import Node
from kgen.normal.nest import Nest, elements
from kgen.symbolic import Values

MAX_WIDTH = 16


@dataclass(frozen=True)
class Fetch:
    name: str
    type: str
    call: str


def fetches(accessors: Accessors, nodes: list[Node], run: Run) -> list[Fetch]:
    return [Fetch(accessors.name(x), f"Vec<{x.dtype}, {run.width}>", accessors.load(x, run)) for x in nodes]


def finish(accessors: Accessors, nest: Nest, vectors: Mapping[Node, str], run: Run) -> list[str]:
    results = {f"y{index}": store.value for index, store in enumerate(nest.stores)}
    lines = vector_code(results, vectors, run.width, accessors.params)
    return lines + [accessors.store(store, run, name) for name, store in zip(results, nest.stores, strict=True)]


def widths(nest: Nest, values: Values) -> list[int]:
    """Widest first. A store of more than 16 bytes would write half sectors; a load of 32 is served from L1."""
    most = elements(nest.stores[0].access, values)
    full = [access for access in nest.loads.values() if not access.counts and elements(access, values) >= most]
    widest = min([16 // store.access.dtype.bytes for store in nest.stores] + [32 // x.dtype.bytes for x in full])
    return [widest >> halvings for halvings in range(widest.bit_length())]
