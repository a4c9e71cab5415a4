"""The normal forms of a matmul with reductions along its rows, which either fit a tile or span several."""

from dataclasses import dataclass, replace

from kgen.model.graph import Dims, Load, Node, Reduce, rewrite, walk
from kgen.model.program import Program, Tensor
from kgen.model.syntax import Axis
from kgen.normal.contraction import Contraction, RowFolds, matmul_form
from kgen.normal.folds import Fold, folded, in_two_sweeps
from kgen.normal.leaves import addressed
from kgen.normal.loops import Dimensions, dims_of
from kgen.normal.nest import Store, nest_of
from kgen.normal.sweeps import Sweep
from kgen.symbolic import Int, Values, product, var

TILES = "<tiles>"  # the dimension of partial states: the product's tiles along a row


@dataclass(frozen=True)
class SpanningRows:
    """Each tile leaves the states of its folds in the workspace. A second launch merges them, and goes on."""

    contraction: Contraction
    partials: tuple[Tensor, ...]
    ending: Program

    def ending_sweep(self, sizes: Values) -> Sweep:
        program = self.ending
        dimensions = Dimensions.of(program, sizes)
        found = addressed(program, program.results, dimensions, sizes)
        stores = [Store(x, dimensions.access(t, t.dims)) for t, x in zip(program.outputs, found.results, strict=True)]
        kept, tiles = dimensions.group(program.outputs[0].dims), dimensions.group([TILES])
        return Sweep(nest_of(kept, tiles, found.leaves, stores, sizes), found.conditions, program.math)


def _row(program: Program) -> Dims:
    return next(node.over for node in program.nodes if isinstance(node, Reduce))


def _length(row: Dims) -> Int:
    return product(map(var, row))


def takes_one_sweep(node: Reduce) -> bool:
    """Whether none of its folds needs another's result, so that the parts of a row can be folded apart."""
    inputs = {arg: Load(arg.dtype, arg.dims, (), f"<{place}>") for place, arg in enumerate(node.args)}
    folds = [x for x in walk(folded(rewrite([node], known=inputs), _length(node.over))) if isinstance(x, Fold)]
    return not any(isinstance(x, Fold) for fold in folds for x in walk(fold.args))


def whole_rows_form(program: Program, sizes: Values) -> Contraction:
    row = _row(program)
    results = in_two_sweeps(folded(program.results, _length(row)), _length(row))
    return _with_folds(replace(program, results=results), sizes, row, by_tile=False)


def spanning_rows_form(program: Program, sizes: Values) -> SpanningRows:
    row = _row(program)
    outputs = dict(zip(program.outputs, folded(program.results, _length(row)), strict=True))
    early = {tensor: node for tensor, node in outputs.items() if row[0] in tensor.dims}
    late = {tensor: node for tensor, node in outputs.items() if tensor not in early}
    rows = next(iter(late)).dims
    partials: list[Tensor] = []
    merged: dict[Node, Node] = {}
    for fold in (node for node in walk(late.values()) if isinstance(node, Fold)):
        loads = []
        for member in _state_of_a_tile(fold, _length(row)):
            tensor = Tensor(f"<partial {len(partials)}>", member.dtype, tuple(Axis((dim,)) for dim in (TILES, *rows)))
            partials.append(tensor)
            early[replace(tensor, axes=tensor.axes[1:])] = member  # one tile's plane
            loads.append(Load(tensor.dtype, tensor.dims, (), tensor.name))
        merged[fold] = replace(fold, args=tuple(loads), merges=True)
    first = replace(program, outputs=tuple(early), results=tuple(early.values()))
    results = rewrite(late.values(), known=merged)
    ending = replace(program, inputs=(*program.inputs, *partials), outputs=tuple(late), results=results)
    return SpanningRows(_with_folds(first, sizes, row, by_tile=True), tuple(partials), ending)


def _state_of_a_tile(fold: Fold, length: Int) -> tuple[Node, ...]:
    """In registers, it takes fewer instructions to find a peak first. It must still start where the fold's own does."""
    if fold.kind != "Exponentials":
        return tuple(fold.members.values())
    peak, total = in_two_sweeps(fold.members.values(), length)
    (greatest,) = peak.args
    assert isinstance(greatest, Fold)
    return rewrite([peak, total], known={greatest: replace(greatest, start=(("value", dict(fold.start)["peak"]),))})


def _with_folds(program: Program, sizes: Values, row: Dims, by_tile: bool) -> Contraction:
    """The row lies along n, and the outputs that lack it are the sink's."""
    form = matmul_form(program, sizes, row)
    form = form.transposed() if set(dims_of(form.m)) & set(row) else form
    epilogue = form.epilogue

    def outputs(has_row: bool) -> list[int]:
        return [place for place, tensor in enumerate(program.outputs) if (row[0] in tensor.dims) == has_row]

    results, own_results = (tuple(epilogue.results[place] for place in outputs(x)) for x in (True, False))
    stores, own_stores = (tuple(epilogue.stores[place] for place in outputs(x)) for x in (True, False))
    sink = RowFolds(results=own_results, stores=own_stores, by_tile=by_tile)
    return replace(form, epilogue=replace(epilogue, results=results, stores=stores, sinks=(sink,)))
