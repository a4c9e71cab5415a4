"""What lowering either kernel has in common: the launches before and after it, and the text that it includes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kgen.engines.attention.facts import Facts
from kgen.engines.attention.parts import PartsCode, parts_code
from kgen.engines.attention.ranges import Survey, launch_surveys, range_code
from kgen.engines.attention.split import MOST_PARTS
from kgen.engines.attention.writing import Writer
from kgen.engines.draft import INDEX_LIMIT, Draft, KernelCode
from kgen.model.graph import Node
from kgen.normal.attention import AXES
from kgen.normal.loops import Access, Group, Loop, dense_access, extent_of
from kgen.normal.weighted import Mix, Weighted
from kgen.symbolic import ceil_div, lift
from kgen.tables.dtypes import DType

_THREADS = 256


@dataclass(frozen=True)
class MixCode:
    operand: str
    channels: str  # d or e
    weight: list[str]
    finish: list[str]
    returns: DType | None  # the type of the one result, if the caller stores it


@dataclass(frozen=True, kw_only=True)
class WeightedCode:
    """What `walk.j2` and `weighted/shared.j2` spell out."""

    accumulator: DType
    extents: dict[str, str]
    rounds: str
    parts: int
    ranges: list[str]
    work: PartsCode
    scored: list[tuple[str, str]]  # each product of scores, as its operands' names
    mixes: list[MixCode]
    width: int


@dataclass(frozen=True, kw_only=True)
class _MergeCode(KernelCode):
    template = "attention/weighted/merge.j2"
    accumulator: DType
    parts: int
    outputs: str
    channels: str
    split: list[str]
    partial: str
    finish: list[str]


def channels_of(mix: Mix) -> str:
    return AXES[mix.operand][1]


def sides_of(form: Weighted, head: tuple[int, int]) -> tuple[list[int], list[int]]:
    """The channels that each product of scores sums over, and those of each mix."""
    return list(head[: len(form.scores)]), [head[mix.operand == "v"] for mix in form.mixes]


def fixed_terms(form: Weighted, facts: Facts, rounds: int, parts: int) -> dict[str, float]:
    columns = sum(sides_of(form, (facts.d, facts.e))[1])
    terms = replace(facts, batch=facts.batch // rounds, e=columns).fixed_terms(parts)
    return {**terms, "merge": terms["merge"] + (parts > 1) * (len(form.mixes) - 1)}


def splits_of(facts: Facts, tiles: int, keys: int) -> list[int]:
    """No split, and those that fill the SMs once and twice."""
    most = min(ceil_div(facts.n, keys), MOST_PARTS)
    return sorted({1, *(max(1, min(facts.target.sm_count * depth // tiles, most)) for depth in (1, 2))})


@dataclass(frozen=True)
class _Partial:
    """The sums that the parts of a split leave for one mix."""

    groups: dict[str, Group]  # part, batch, m and the channels, each as one loop
    table: Access

    def address(self, writer: Writer[Weighted], writable: bool) -> str:
        return writer.indices(**self.groups).address("partials", self.table, writable)


def _partial(draft: Draft, form: Weighted, mix: Mix, parts: int) -> _Partial:
    extents = {"part": lift(parts)} | {x: extent_of(getattr(form, x)) for x in ("batch", "m", channels_of(mix))}
    loops = tuple(map(Loop, extents.values()))
    table = dense_access(draft.scratch(extent_of(loops) * form.accumulator.bytes), form.accumulator, loops)
    return _Partial({name: (loop,) for name, loop in zip(extents, loops, strict=True)}, table)


@dataclass(frozen=True)
class Shared:
    writer: Writer[Weighted]  # of the main kernel
    surveys: dict[Node, Survey]
    parts: int
    partials: list[_Partial]

    @staticmethod
    def begin(draft: Draft, form: Weighted, tile: tuple[int, int], parts: int) -> Shared:
        surveys = launch_surveys(draft, form, tile)
        partials = [_partial(draft, form.summed, mix, parts) for mix in form.mixes if parts > 1]
        scratch = [*(x.table for x in surveys.values()), *(x.table for x in partials)]
        return Shared(Writer(draft, draft.params([*form.accesses, *scratch]), form), surveys, parts, partials)

    @property
    def of_tiles(self) -> Writer[Weighted]:
        """For what has no rounds."""
        return replace(self.writer, form=self.writer.form.summed)

    def code(self, width: int = 1, stores: bool = True) -> WeightedCode:
        """The epilogues finish `width` outputs at a time, and either `stores` them or return them."""
        writer, form = self.writer, self.writer.form
        work, weights = parts_code(writer, {})
        endings = [[f"store({x.address(writer, writable=True)}, sum);"] for x in self.partials] or [
            self.of_tiles.finish(mix.outputs, {mix.sum: "sum"}, channels_of(mix), width, stores) for mix in form.mixes
        ]
        return WeightedCode(
            accumulator=form.accumulator,
            extents={name: writer.extent(name) for name in "mnde"},
            rounds=writer.params.count("rounds", extent_of(form.rounds)),
            parts=self.parts,
            ranges=range_code(writer, self.surveys),
            work=work,
            scored=[("q", "k"), ("r", "v")][: len(form.scores)],
            mixes=[
                MixCode(mix.operand, channels_of(mix), weight, ending, None if stores else mix.outputs[0][1].dtype)
                for mix, weight, ending in zip(form.mixes, weights, endings, strict=True)
            ],
            width=width,
        )

    def end(self) -> None:
        draft, form = self.writer.draft, self.writer.form.summed
        for mix, partial in zip(form.mixes, self.partials, strict=False):
            writer = Writer(draft, draft.params([*form.accesses, partial.table]), form)
            loops = {name: loop for name, (loop,) in partial.groups.items() if name != "part"}
            outputs, indices = extent_of(tuple(loops.values())), writer.indices(output=tuple(loops.values()))
            draft.require([outputs.at_most(INDEX_LIMIT)])
            names = ", ".join(f"{name} = {indices.name(loop)}" for name, loop in loops.items())
            code = _MergeCode(
                accumulator=form.accumulator,
                parts=self.parts,
                outputs=indices.extent("output"),
                channels=channels_of(mix),
                split=[*indices.split("output"), f"const int {names};"],
                partial=partial.address(writer, writable=False),
                finish=writer.finish(mix.outputs, {mix.sum: "sum"}, channels_of(mix)),
            )
            draft.launch("merge", code, writer.params, blocks=ceil_div(outputs, _THREADS), threads=_THREADS)
