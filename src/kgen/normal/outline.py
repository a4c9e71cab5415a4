"""What an engine needs to know of a whole graph, to say which region it could take.

A *region* is the part of a graph that one instance computes. An *anchor* is a collective that needs an engine of its
own: anything but a plain reduction or a segment. Round each anchor, each shape of engine offers `Claim`s, and the
search picks one. Claims run in the order of their first anchors, so one may read only what depends on earlier anchors
alone, and must store enough that nothing outside it needs a collective that it owns. Maps and reductions compute all
the rest.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from kgen.model.graph import Apply, Cast, Collective, Dims, Node, Pick, Reduce, Segment, Sort, uncast, walk
from kgen.model.program import Program, Tensor
from kgen.normal.precision import factors_of
from kgen.normal.repeats import copies_last
from kgen.symbolic import Values


@dataclass(frozen=True)
class Claim:
    owned: frozenset[Node]  # the collectives that it computes
    stores: tuple[Node, ...]
    reads: tuple[Node, ...] = ()  # what must be stored first, besides the collectives that it does not own
    order: Dims = ()  # of the dimensions of a temporary that it stores, if that matters
    takes_outputs: bool = False  # it writes every output that is left, whatever its dimensions
    fuses: bool = False  # it owns more than its anchor, which `fuse=no` forbids
    runs_at: Node | None = None  # a later anchor of its own, if it reads what the anchors before that one give
    insists: bool = False  # if an engine takes it, it wins whatever the estimates: the others need far more memory
    groups: Node | None = None  # a segment that it follows by itself, even if another region has stored it


class Outline:
    def __init__(self, program: Program, sizes: Values) -> None:
        self.program, self.sizes = program, sizes
        collectives = (x for x in program.nodes if isinstance(x, Collective))
        self.anchors = copies_last(x for x in collectives if not isinstance(x, Reduce | Segment))
        self.outputs: dict[Tensor, Node] = dict(zip(program.outputs, program.results, strict=True))
        self._operands = {arg for product in program.products for arg in product.args}
        self._latest: dict[Node, int] = {}  # the place of the last anchor that a node depends on
        places: dict[Node, int] = {anchor: place for place, anchor in enumerate(self.anchors)}
        for sort in (x for x in self.anchors if isinstance(x, Sort)):
            places[sort] = places[self.alike(sort)[0]]
        for node in program.nodes:
            self._latest[node] = max([places.get(node, -1), *(self._latest[arg] for arg in node.args)])

    def alike(self, sort: Sort) -> list[Node]:
        """All that the same sort gives."""
        return [x for x in self.anchors if isinstance(x, Sort) and (x.args, x.to) == (sort.args, sort.to)]

    def precedes(self, node: Node, anchor: Node) -> bool:
        """Whether a value can be known before the anchor's region runs."""
        return self._latest[node] < self._latest[anchor]

    def epilogue(self, anchor: Node, sources: Collection[Node]) -> list[Node]:
        """The sources, and all that follows from them element by element, in the region of this first anchor."""
        found, dims = dict.fromkeys(sources), {frozenset(source.dims) for source in sources}
        for node in self.program.nodes:
            follows = isinstance(node, Apply | Cast) and frozenset(node.dims) in dims and found.keys() & node.args
            if follows and all(arg in found or self.precedes(arg, anchor) for arg in node.args):
                found[node] = None
        return list(found)

    def finished(self, epilogue: Iterable[Node]) -> list[Node]:
        """The outputs among some values, in the kernel's order."""
        values = set(epilogue)
        return list(dict.fromkeys(x for t, x in self.outputs.items() if x in values and set(t.dims) == set(x.dims)))

    def needs(self, sources: Collection[Node], known: Collection[Node]) -> bool:
        """Whether an output depends on a source other than through the known values."""
        reached = walk(self.program.results, stop=known.__contains__)
        return any(node in sources and node not in known for node in reached)

    def handed(self, epilogue: Sequence[Node], sources: Collection[Node], known: Collection[Node] = ()) -> list[Node]:
        """What a region stores of its epilogue: its outputs, and the fewest bytes through which the rest can go on."""
        outputs = self.finished(epilogue)
        stored = {*outputs, *known}
        if not self.needs(sources, stored):
            return outputs
        inside = set(epilogue)
        border = (x for x in walk(self.program.results, stop={*inside, *stored}.__contains__) if x in inside)
        parts = (part for x in border for part in (stored_parts(x) if x in self._operands else [storable(x)]))
        used = [x for x in parts if set(sources) & set(walk([x], stop=stored.__contains__)) - stored]
        whole = (
            x for x in reversed(epilogue) if not x.dtype.is_packed and not (x in self._operands and stored_parts(x)[1:])
        )
        gates = ([x] for x in whole if not self.needs(sources, {*stored, x}))
        cheapest = min([list(dict.fromkeys(used)), *gates], key=lambda values: sum(x.dtype.bytes for x in values))
        return outputs + cheapest


def storable(node: Node) -> Node:
    """A value from which this one follows by casts: none is wider than it need be, and none is packed."""
    while isinstance(node := uncast(node), Cast) and node.dtype.is_packed:
        node = node.args[0]
    return node


def stored_parts(operand: Node) -> list[Node]:
    """Of a product's operand. fp8 is stored apart from its scales, as when one product's results are quantised."""
    factors = [storable(factor) for factor in factors_of(uncast(operand))]
    is_scaled_fp8 = any(isinstance(x, Cast) and x.dtype.is_float and x.dtype.bits == 8 for x in factors)
    return factors if is_scaled_fp8 else [storable(operand)]


def is_direct(node: Node) -> bool:
    """Whether a loader can work a value out from memory, once the values that it picks from or by are there."""
    reached = walk([node], stop=lambda part: isinstance(part, Pick | Segment | Sort))
    return not any(isinstance(part, Collective) and not isinstance(part, Segment | Sort) for part in reached)
