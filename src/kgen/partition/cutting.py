"""Turns a choice of claims into regions that run in turn. Maps and reductions take whatever no claim has."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.engines import maps, reductions
from kgen.model.graph import Collective, Dims, Load, Node, Pick, Product, Reduce, Scatter, Segment, rewrite, walk
from kgen.model.program import Program, Tensor
from kgen.model.syntax import Axis
from kgen.normal.expansion import searched
from kgen.normal.members import without_left_out
from kgen.normal.outline import Claim, Outline
from kgen.normal.sweeps import plain_sum
from kgen.plan import Region

_Stores = Mapping[Tensor, Node]


@dataclass(frozen=True)
class Cover:
    regions: tuple[Region, ...]
    temporaries: Mapping[Tensor, Node]  # what goes through the workspace, with the value that each holds
    fuses: bool
    insisted: int  # the products, copies apart, in claims that insist


@dataclass(frozen=True)
class _Space:
    """What the values of one loop nest have in common."""

    kept: frozenset[str]
    over: frozenset[str] = frozenset()
    fastest: str | None = None  # a map writes along one dimension

    def has(self, dims: Iterable[str]) -> bool:
        return frozenset(dims) in (self.kept, self.kept | self.over)

    def owns(self, node: Node) -> bool:
        return isinstance(node, Reduce) and _space_of(node) == self


def _space_of(node: Reduce) -> _Space:
    return _Space(frozenset(node.space) - frozenset(node.over), frozenset(node.over))


class _Overwritten(Exception):
    """An output's previous value might be gone before a region has read it."""


def saved_name(output: str) -> str:
    """Of the temporary that holds an output's previous value."""
    return f"<old {output}>"


def cut(outline: Outline, claims: Sequence[tuple[str, Claim]], tallies: bool = False) -> Cover:
    """`claims` come with their shapes' names, each after those whose results it reads.

    With `tallies`, a nest also finds the outputs that are sums down its columns, as a bias's gradient is.
    """
    saved: list[Tensor] = []
    while True:
        cutter = _Cutter(outline, saved, tallies)
        with contextlib.suppress(_Overwritten):
            for shape, claim in claims:
                cutter.add_claim(shape, claim)
            cutter.add_nests(dict(cutter.pending))
            insisted = sum(type(node) is Product for _, x in claims if x.insists for node in x.owned)
            return Cover(tuple(cutter.regions), cutter.temporaries, any(x.fuses for _, x in claims), insisted)


class _Cutter:
    def __init__(self, outline: Outline, saved: list[Tensor], tallies: bool) -> None:
        """The previous values of the `saved` outputs are copied first. One that is found to need it is added."""
        self._program, self._sizes, self._saved, self._tallies = outline.program, outline.sizes, saved, tallies
        self._places = {node: place for place, node in enumerate(outline.program.nodes)}
        self._found: dict[Node, Node] = {}  # how later regions get a value
        self._copies: dict[str, str] = {}
        self._outputs, self.pending = outline.outputs, dict(outline.outputs)
        self.temporaries: dict[Tensor, Node] = {}
        self.regions: list[Region] = []
        for tensor in saved:
            value = Load(tensor.dtype, tensor.dims, (), tensor.name)
            copy = self._temporary(saved_name(tensor.name), value, tensor.dims)
            self._add_region(maps.SHAPE.name, {copy: value})
            self._copies[tensor.name] = copy.name

    def add_claim(self, shape: str, claim: Claim) -> None:
        reached = set(self._reach(claim.stores))  # a value that is stored already may stand between
        self._add_values(node for node in claim.reads if node in reached)
        while needs := self._needs(claim.stores, claim.owned.__contains__, claim.groups):
            self._add_values(needs)
        stores = dict(self.pending) if claim.takes_outputs else self._destinations(claim.stores, claim.order)
        owned = (node for node in self._program.nodes if node in claim.owned)
        guarded = {node: new for node in owned if (new := without_left_out(node, claim.owned)) is not node}
        self._add_values(arg for old, new in guarded.items() for arg in new.args if arg not in old.args)
        results = dict(zip(stores, rewrite(stores.values(), known=guarded), strict=True))
        self._add_region(shape, results, claim.groups)
        self._remember(stores)

    def add_nests(self, stores: _Stores, remembers: bool = False) -> None:
        def is_wanted(tensor: Tensor, node: Node) -> bool:
            return node not in self._found if tensor in self.temporaries else tensor in self.pending

        while stores := {tensor: node for tensor, node in stores.items() if is_wanted(tensor, node)}:
            homes = self._homes(stores)
            space = homes[min(stores, key=lambda tensor: self._may_wait(stores[tensor]))]
            group = {tensor: node for tensor, node in stores.items() if homes[tensor] == space}
            if needs := self._needs(group.values(), space.owns):
                self._add_values(needs[:1])
                continue
            tallies = self._tallies_of(space, group) if self._tallies else {}
            shape = reductions.TALLIED if tallies else reductions.SHAPE if space.over else maps.SHAPE
            self._add_region(shape.name, group | tallies, tallies=tallies)
            self._remember(group if remembers else {})
            stores = {tensor: node for tensor, node in stores.items() if tensor not in group}

    def _may_wait(self, node: Node) -> bool:
        """For another nest to take it along."""
        return self._tallies and plain_sum(node) is not None

    def _tallies_of(self, space: _Space, group: _Stores) -> dict[Tensor, Node]:
        """The outputs that add up, over the same rows, something that has much in common with a nest's values."""
        whole = space.kept | space.over
        shared = {node for node in walk(group.values(), stop=self._found.__contains__) if set(node.dims) == whole}
        by_rows: dict[frozenset[str], dict[Tensor, Node]] = {}
        for tensor, node in self.pending.items():
            total = plain_sum(node)
            if total is None or total in self._found or set(tensor.dims) != set(total.dims) or tensor in group:
                continue
            fits = _space_of(total) == _Space(space.over, space.kept) if space.over else space.fastest in total.dims
            is_near = set(total.space) == whole and shared.intersection(walk(total.args, stop=self._found.__contains__))
            if fits and is_near and not self._needs(total.args, space.owns):
                by_rows.setdefault(frozenset(total.over), {})[tensor] = node
        return next(iter(by_rows.values()), {})

    def _add_values(self, nodes: Iterable[Node]) -> None:
        values = {x: searched(x) if isinstance(x, Segment) else x for x in nodes if x not in self._found}
        self._remember({t: x for t, x in self._outputs.items() if x in values and t not in self.pending})
        self.add_nests(self._destinations(x for x in values.values() if x not in self._found), remembers=True)
        self._found |= {node: self._found[value] for node, value in values.items() if value is not node}

    def _destinations(self, nodes: Iterable[Node], order: Dims = ()) -> dict[Tensor, Node]:
        """The outputs that hold just these values, and a temporary for each of the others."""
        nodes = list(dict.fromkeys(nodes))
        stores = {t: x for t, x in self.pending.items() if x in nodes and set(t.dims) == set(x.dims)}
        for node in (node for node in nodes if node not in stores.values()):
            dims = tuple(dim for dim in dict.fromkeys((*order, *node.dims)) if dim in node.dims)
            stores[self._temporary(f"<value {self._places.setdefault(node, len(self._places))}>", node, dims)] = node
        return stores

    def _temporary(self, name: str, node: Node, dims: Dims) -> Tensor:
        """No tensor of a user's has such a name."""
        tensor = Tensor(name, node.dtype, tuple(Axis((dim,)) for dim in dims))
        self.temporaries[tensor] = node
        return tensor

    def _remember(self, stores: _Stores) -> None:
        for tensor, node in stores.items():
            if set(tensor.dims) == set(node.dims):
                self._found.setdefault(node, Load(node.dtype, tensor.dims, (), tensor.name))

    def _reach(self, roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
        """The nodes that a region with these roots would compute."""
        return [x for x in walk(roots, stop=lambda node: node in self._found or stop(node)) if x not in self._found]

    def _needs(self, roots: Iterable[Node], owns: Callable[[Node], bool], groups: Node | None = None) -> list[Node]:
        """What must be stored first: others' collectives, values that are picked from, and those in positions."""

        def is_foreign(node: Node) -> bool:
            return isinstance(node, Collective) and not owns(node) and node is not groups

        needs = []
        for node in self._reach(roots, lambda node: is_foreign(node) or isinstance(node, Pick)):
            if isinstance(node, Pick):
                source, *positions = node.args
                needs += [] if isinstance(source, Load) or source in self._found else [source]
                needs += self._needs(positions, lambda node: False, groups)
            elif is_foreign(node):
                needs.append(node)
        return needs

    def _homes(self, stores: _Stores) -> dict[Tensor, _Space]:
        """A value goes with its outermost reduction if it has that one's shape, or else with another's that has."""

        def reducing(node: Node, dims: Dims) -> _Space | None:
            outermost = self._reach([node], lambda part: isinstance(part, Reduce | Pick))
            spaces = (_space_of(part) for part in outermost if isinstance(part, Reduce))
            return next((space for space in spaces if space.has(dims)), None)

        def mapping(dims: Dims) -> _Space:
            return _Space(frozenset(dims), fastest=next((dim for dim in reversed(dims) if self._sizes[dim] != 1), None))

        spaces = {tensor: reducing(node, tensor.dims) for tensor, node in stores.items()}
        found = [space for tensor, space in spaces.items() if space and not self._may_wait(stores[tensor])]
        return {
            tensor: space or next((x for x in found if x.has(tensor.dims)), None) or mapping(tensor.dims)
            for tensor, space in spaces.items()
        }

    def _add_region(
        self, shape: str, stores: _Stores, groups: Node | None = None, tallies: Collection[Tensor] = ()
    ) -> None:
        self._check_previous_values(stores, tallies)

        def from_copy(node: Node) -> Node:
            return replace(node, tensor=self._copies.get(node.tensor, node.tensor)) if isinstance(node, Load) else node

        results = rewrite(stores.values(), from_copy, {x: y for x, y in self._found.items() if x is not groups})
        loaded = {node.tensor for node in walk(results) if isinstance(node, Load)}
        known = (*self._program.tensors.values(), *self.temporaries)
        inputs = tuple(tensor for tensor in known if tensor.name in loaded and tensor not in stores)
        program = replace(self._program, inputs=inputs, outputs=tuple(stores), results=results, idle=())
        self.regions.append(Region(shape, _with_own_relations(program)))
        self.pending = {tensor: node for tensor, node in self.pending.items() if tensor not in stores}

    def _check_previous_values(self, stores: _Stores, tallies: Collection[Tensor]) -> None:
        """A region that overwrites an output may read of it only the element, or the row, that it is about to store."""
        for tensor, result in stores.items():
            nodes = self._reach([result])
            own_dims = set(total.space if tensor in tallies and (total := plain_sum(result)) else tensor.dims)
            moved = [arg for node in nodes for arg in _moved_arguments(node)]
            elsewhere = self._reach(moved)
            for node in nodes:
                read = self._program.tensors[node.tensor] if isinstance(node, Load) else None
                if read is None or read not in self._program.outputs or read in self._saved:
                    continue
                in_place = node.dims == read.dims and own_dims == set(read.dims) and node not in elsewhere
                if read not in self.pending or (read in stores and not in_place):
                    self._saved.append(read)
                    raise _Overwritten


def _moved_arguments(node: Node) -> tuple[Node, ...]:
    """Those whose elements end up in other rows."""
    if isinstance(node, Scatter):
        return node.args[:2]
    return node.args if isinstance(node, Pick | Collective) and not isinstance(node, Reduce) else ()


def _with_own_relations(program: Program) -> Program:
    """A size that another region's convolution decides is free in this one, so that it can be checked alone."""
    own = {(w.convolved, w.convolved_extent) for x in program.nodes if isinstance(x, Product) for w in x.windows}
    definitions = tuple(pair for pair in program.relations.definitions if pair in own or pair[1].is_const)
    return replace(program, relations=replace(program.relations, definitions=definitions))
