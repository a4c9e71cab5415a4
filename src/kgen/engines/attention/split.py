"""Keys that are split over blocks: each part leaves its sums and its weight, and a second launch joins them."""

from collections.abc import Iterable
from dataclasses import dataclass

from kgen.emit.addressing import Indices
from kgen.engines.attention.facts import Facts
from kgen.engines.attention.softmax import EpilogueCode, epilogue_code
from kgen.engines.attention.writing import Writer
from kgen.engines.draft import INDEX_LIMIT, Draft, KernelCode
from kgen.normal.attention import Attention, Scored
from kgen.normal.loops import Access, Group, Loop, dense_access, extent_of
from kgen.symbolic import ceil_div, lift

MOST_PARTS = 128
_THREADS = 256
_WEIGHT_NUMBERS = 4  # the top, the total and whether there is a member, as one vector


@dataclass(frozen=True)
class Partials:
    groups: dict[str, Group]  # part, batch, m and e, each as one loop
    sums: Access
    weights: Access

    def addresses(self, writer: Writer[Scored], writable: bool) -> dict[str, str]:
        indices = Indices(writer.params, self.groups)
        return {name: indices.address(name, getattr(self, name), writable) for name in ("sums", "weights")}


@dataclass(frozen=True, kw_only=True)
class _MergeCode(KernelCode):
    template = "attention/merge.j2"
    parts: int
    slices: int
    outputs: str
    split: list[str]
    partials: dict[str, str]
    extents: dict[str, str]
    epilogue: EpilogueCode


def splits_of(facts: Facts, tiles: int, keys: int, depths: Iterable[int]) -> list[int]:
    """No split, and those that give each SM just so many parts."""
    blocks = ceil_div(facts.n, keys)
    fills = (min(facts.target.sm_count * depth // tiles, blocks, MOST_PARTS) for depth in depths)
    return sorted({1, *(ceil_div(blocks, ceil_div(blocks, parts)) for parts in fills if parts)})


def partials_of(draft: Draft, form: Attention, parts: int) -> Partials:
    part, batch, m, e = Loop(lift(parts)), *(Loop(extent_of(group)) for group in (form.batch, form.m, form.e))

    def table(*loops: Loop) -> Access:
        return dense_access(draft.scratch(extent_of(loops) * form.accumulator.bytes), form.accumulator, loops)

    groups: dict[str, Group] = {"part": (part,), "batch": (batch,), "m": (m,), "e": (e,)}
    return Partials(groups, table(part, batch, m, e), table(batch, m, part, Loop(lift(_WEIGHT_NUMBERS))))


def launch_merge(draft: Draft, form: Attention, partials: Partials, parts: int) -> None:
    writer = Writer(draft, draft.params([*form.accesses, partials.sums, partials.weights]), form)
    loops = {name: partials.groups[name][0] for name in ("batch", "m", "e")}
    outputs, slices = extent_of(tuple(loops.values())), 1 if parts <= 8 else 4 if parts <= 32 else 8
    draft.require([outputs.at_most(INDEX_LIMIT)])
    indices = writer.indices(output=tuple(loops.values()))
    names = ", ".join(f"{name} = {indices.name(loop)}" for name, loop in loops.items())
    code = _MergeCode(
        parts=parts,
        slices=slices,
        outputs=indices.extent("output"),
        split=[*indices.split("output"), f"const int {names};"],
        partials=partials.addresses(writer, writable=False),
        extents={name: writer.extent(name) for name in "me"},
        epilogue=epilogue_code(writer),
    )
    draft.launch("merge", code, writer.params, blocks=ceil_div(outputs, _THREADS // slices), threads=_THREADS)
