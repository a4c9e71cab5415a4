"""Walks a graph backwards, and makes a kernel of the gradients."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.errors import Error, Unsupported, suggest
from kgen.gradient.attention import rules_of
from kgen.gradient.broadcasts import ZERO, added, fitted, is_zero, joined
from kgen.gradient.rules import RULES, Step
from kgen.lang.checker import IDLE, check_family
from kgen.lang.writer import unused_name, write
from kgen.model import build, syntax
from kgen.model.graph import Load, Node, rewrite, uncast, walk
from kgen.model.problem import keywords_of
from kgen.model.program import Program, Tensor

SUFFIX = "_grad"


@dataclass(frozen=True)
class Backward:
    """A gradient's graph. It may use any value of the forward's."""

    forward: Program
    program: Program

    def kernel(self, saved: Mapping[Node, Node] | None = None, holders: Sequence[Tensor] = ()) -> Program:
        """Checked. It reads the `saved` values from `holders`, which are further inputs, and works out the rest."""
        program, labelled = self.program, list(self.program.labels)
        nodes, count = rewrite([*program.results, *labelled], known=saved), len(program.results)
        labels = {new: program.labels[old] for old, new in zip(labelled, nodes[count:], strict=True)}
        program = replace(program, inputs=(*program.inputs, *holders), results=nodes[:count], labels=labels)
        return checked(program, self.forward)


def load(tensor: Tensor) -> Node:
    return Load(tensor.dtype, tensor.dims, (), tensor.name)


def dense(name: str, like: Tensor) -> Tensor:
    return Tensor(name, like.dtype, tuple(replace(axis, stride=None) for axis in like.axes))


def checked(program: Program, origin: Program) -> Program:
    """Through its syntax, by which workers, caches and exports know a kernel.

    Its origin's values stay in it, idle, so that it takes the same inputs and sizes however few of them it needs.
    """
    idle = (*origin.results, *origin.idle, *map(load, program.inputs))
    try:
        (result,) = check_family(write(replace(program, idle=idle)))
    except Error as error:
        raise Unsupported(f"{program.name} cannot be derived: {error.cause}", program.kernel.at, error.hint) from None
    known, kernel = {*keywords_of(result), *(t.name for t in result.inputs if not t.dtype.is_float)}, result.kernel

    def kept(settings: Sequence[syntax.Setting]) -> tuple[syntax.Setting, ...]:
        return tuple(setting for setting in settings if setting.name in known)

    sizes = tuple(replace(size, settings=kept(size.settings)) for size in kernel.sizes)
    return replace(result, kernel=replace(kernel, defaults=kept(kernel.defaults), sizes=sizes))


def sources(program: Program, outputs: Collection[str] | None = None) -> tuple[str, ...]:
    """The tensors that have a gradient: those from which floats alone lead to these outputs, or to any."""
    roots = (x for t, x in zip(program.outputs, program.results, strict=True) if outputs is None or t.name in outputs)
    reached = walk(roots, stop=lambda node: not node.dtype.is_float)
    names = {node.tensor for node in reached if isinstance(node, Load) and node.dtype.is_float}
    return tuple(name for name, tensor in program.tensors.items() if name in names and not tensor.dtype.is_packed)


def gradient(program: Program, wanted: Sequence[str] = ()) -> Program:
    """Of the inputs named, or of all that have one."""
    possible = sources(program)
    for name in wanted:
        if name not in possible:
            raise _no_gradient(program, name)
        if wanted.count(name) > 1:
            raise Error(f"{name} is named twice", hint="name each once")
    if not possible:
        cause = f"{program.name} has no gradient: floats alone lead from no input to an output"
        raise Unsupported(cause, program.kernel.at)
    return derive(program, wanted or possible).kernel()


def origin(program: Program) -> Program | None:
    """The kernel that this one is the gradient of, if it is one. Its values are still there, under their names."""
    values = {name.removeprefix(IDLE): node for node, name in program.labels.items()}
    given = {t: name for t in program.inputs if (name := t.name[1:].rstrip("_")) in values and t.name[0] == "d"}
    if not program.name.endswith(SUFFIX) or not given:
        return None
    forward = replace(
        program,
        inputs=tuple(tensor for tensor in program.inputs if tensor not in given),
        outputs=tuple(dense(name, tensor) for tensor, name in given.items()),
        results=tuple(values[name] for name in given.values()),
        idle=(),
    )
    with contextlib.suppress(Error):
        if gradient(forward, wanted_by(program)).results == program.results:
            return forward
    return None


def wanted_by(program: Program) -> list[str]:
    """The inputs whose gradients a gradient's outputs are."""
    return [tensor.name[1:].rstrip("_") for tensor in program.outputs]


def _no_gradient(program: Program, name: str) -> Error:
    if scalar := next((scalar for scalar in program.scalars if scalar.name == name), None):
        return Error(
            f"{name} has no gradient: it is a scalar", hint=f"declare it as a tensor: {name}: {scalar.dtype}[]"
        )
    if not isinstance(name, str):
        return Error(f"an input's name must be a str, not {type(name).__name__}", hint='write gradient("x", "w")')
    if name not in program.loaded:
        return Error(f"{program.name} reads no input called {name}", hint=suggest(name, sources(program)))
    dtype = program.tensors[name].dtype
    why = "it reaches the outputs only through" if dtype.is_float and not dtype.is_packed else ""
    cause = f"{why} integers, positions or comparisons" if why else f"it is {dtype}"
    return Error(
        f"{name} has no gradient: {cause}", hint=f"those with one are: {', '.join(sources(program)) or 'none'}"
    )


def derive(program: Program, wanted: Sequence[str], outputs: Collection[str] | None = None) -> Backward:
    """Through these outputs, or through all that are floats. An output's name stands for its previous value."""
    walker = _Walker(program)
    given = {
        tensor.name: dense(walker.new_name(f"d{tensor.name}"), tensor)
        for tensor in program.outputs
        if tensor.dtype.is_float and (outputs is None or tensor.name in outputs)
    }
    made = [dense(walker.new_name(f"d{name}"), program.tensors[name]) for name in wanted]
    found = walker.gradients(given, wanted)
    previous = (tensor for tensor in program.outputs if tensor.name in program.loaded)
    relations = program.relations
    twins = tuple(twin for _, twin in walker.ties)
    graph = replace(
        program,
        kernel=replace(program.kernel, name=program.name + SUFFIX, schedules=()),
        inputs=(*program.inputs, *given.values(), *previous),
        outputs=tuple(made),
        results=tuple(build.cast(found[name], tensor.dtype) for name, tensor in zip(wanted, made, strict=True)),
        relations=replace(relations, dims=relations.dims + twins, ties=(*relations.ties, *walker.ties)),
        labels=walker.labels,
    )
    return Backward(program, graph)


class _Walker:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._names = {*program.tensors, *(scalar.name for scalar in program.scalars)}
        self._dims = {*keywords_of(program), *program.tensors}
        self.labels = dict(program.labels)
        self.ties: list[tuple[str, str]] = []

    def new_name(self, wanted: str) -> str:
        self._names.add(name := unused_name(wanted, self._names))
        return name

    def twin(self, dim: str) -> str:
        self._dims.add(name := unused_name(dim, self._dims))
        self.ties.append((dim, name))
        return name

    def gradients(self, given: Mapping[str, Tensor], wanted: Sequence[str]) -> dict[str, Node]:
        program, varying = self._program, set[Node]()
        for node in (node for node in program.nodes if node.dtype.is_float):
            if node.tensor in wanted if isinstance(node, Load) else varying & set(node.args):
                varying.add(node)
        terms: dict[Node, list[Node]] = defaultdict(list)
        for tensor, result in zip(program.outputs, program.results, strict=True):
            if tensor.name in given:
                g = build.cast(load(given[tensor.name]), tensor.dtype.work)
                terms[result].append(fitted(g, tensor.dims, result))
        found: dict[str, list[Node]] = defaultdict(list)
        known, own_rules = dict[Node, Node](), rules_of(program)
        for node in (node for node in reversed(program.nodes) if node in varying and terms[node]):
            g = known[node] = added(terms[node])
            if isinstance(node, Load):
                found[node.tensor].append(self._as_declared(g, node))
            elif node in program.labels and not isinstance(uncast(g), Load):
                self.labels.setdefault(g, f"d{program.labels[node]}")
            for place, arg in enumerate(node.args):
                rule = own_rules.get(node) or RULES[type(node)]
                if arg in varying and not is_zero(term := rule(node, Step(g, place, self.twin, known))):
                    terms[arg].append(build.cast(term, arg.dtype.work))
        return {name: joined("+", found[name] or [ZERO]) for name in wanted}

    def _as_declared(self, g: Node, node: Load) -> Node:
        pairs = zip(node.dims, self._program.tensors[node.tensor].dims, strict=True)
        return build.pick(g, {used: build.index(declared) for used, declared in pairs if used != declared})
