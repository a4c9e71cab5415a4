"""Picks the cheapest cover of a graph by regions, and a schedule for each.

The search starts from each anchor's plainest claim. It then tries the others, one anchor at a time, and keeps one if
the whole cover's estimate falls. A `schedule` line binds the products that have its knobs, or else one region.
"""

import math
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kgen.engines.schedule import COMMON_KNOBS, FUSE, SEARCH_KNOBS, SORT, YES_NO, Knobs
from kgen.engines.select import Survey, has_knobs, signature, survey
from kgen.engines.shapes import SHAPES
from kgen.engines.tuning import Entry, StaleTuningWarning, look_up, look_up_whole
from kgen.errors import Unsupported
from kgen.model.graph import Collective, Node, Reduce, Sort, walk
from kgen.model.program import Program
from kgen.normal.expansion import expansions
from kgen.normal.outline import Claim, Outline
from kgen.normal.sweeps import plain_sum
from kgen.partition.cutting import Cover, cut
from kgen.partition.memory import joined
from kgen.plan import Choice, Part, Region, plan_values
from kgen.symbolic import Values
from kgen.tables.targets import Target

_Offers = Mapping[Node, Sequence[tuple[str, Claim]]]  # for each anchor, the plainest first
_REFUSED_US = 1e12  # for a region that no engine takes. It is finite, so that one such region is better than two.


@dataclass(frozen=True)
class Decision:
    """How one region came by its schedule."""

    part: Part
    pins: Knobs  # what bound it, from a `schedule` line or a table
    entry: Entry | None


@dataclass(frozen=True)
class Outcome:
    choice: Choice
    cover: Cover
    decisions: tuple[Decision, ...]


def choose(
    program: Program, sizes: Values, target: Target, pins: Knobs, addresses: Values | None = None, tuned: bool = True
) -> Choice:
    """The schedule that the pins ask for; with none, a tuning table's; with none there, the cost model's."""
    return Search(program, sizes, target, addresses).decide(pins, tuned).choice


class Search:
    """One problem's. Tensors are taken to be aligned unless `addresses` says otherwise."""

    def __init__(self, program: Program, sizes: Values, target: Target, addresses: Values | None = None) -> None:
        self._program, self._sizes, self._target, self._addresses = program, sizes, target, addresses or {}
        self._surveys: dict[Hashable, Survey] = {}
        outlines = (Outline(form, sizes) for form in expansions(program, sizes))
        self._forms = [(outline, self._offers(outline)) for outline in outlines]

    def _offers(self, outline: Outline) -> _Offers:
        shapes = [shape for shape in SHAPES.values() if any(x.features <= self._target.features for x in shape.engines)]
        return {x: [(s.name, claim) for s in shapes for claim in s.claims(outline, x)] for x in outline.anchors}

    def survey(self, region: Region, pins: Knobs) -> Survey:
        key = (region.shape, region.program.outputs, region.program.results, *pins.items())
        if key not in self._surveys:
            addresses = {name: self._addresses.get(name, 0) for name in region.program.tensors}
            self._surveys[key] = survey(region, self._sizes, self._target, pins, addresses)
        return self._surveys[key]

    def decide(self, pins: Knobs, tuned: bool) -> Outcome:
        # Tables are measured on aligned tensors.
        tuned = tuned and not pins and not any(address % 16 for address in self._addresses.values())
        if tuned and (whole := self.whole_entry()):
            try:
                return self._decide(whole[1].knobs, whole[1], tuned)
            except Unsupported as refusal:
                _warn_stale(whole[1], refusal)
        return self._decide(pins, None, tuned)

    def whole_entry(self) -> tuple[str, Entry] | None:
        """A row of a table that is for several regions at once, with its key."""
        outline, offers = self._forms[0]
        regions = _cut(outline, offers, {}).regions
        keys = (signature(region, self._sizes) for region in regions)
        return look_up_whole(self._program, self._target, keys) if len(regions) > 1 else None

    def _decide(self, pins: Knobs, entry: Entry | None, tuned: bool) -> Outcome:
        cover = self.cover(pins)
        bound = self._bound(cover, pins)
        decisions = [
            self._schedule(region, self._pins(region, bound, pins), entry if region in bound else None, tuned)
            for region in cover.regions
        ]
        parts = [decision.part for decision in decisions]
        could_fuse = self._program.products and (cover.fuses or len(parts) > 1 or FUSE in pins)
        ending = f", {FUSE}={YES_NO[cover.fuses]}" if could_fuse else ""
        if any(_sorts(outline.program) for outline, _ in self._forms):
            ending += f", {SORT}={YES_NO[any(_sorts(region.program) for region in cover.regions)]}"
        # A part's own region may be an equal one of another cover, which was surveyed first.
        own = (part.schedule for part, region in zip(parts, cover.regions, strict=True) if region in bound)
        schedule = "; ".join(dict.fromkeys(knobs + ending for knobs in own))
        values = plan_values(self._sizes, self._target.sm_count, {})
        return Outcome(joined(parts, cover.temporaries, schedule, values), cover, tuple(decisions))

    def _schedule(self, region: Region, pins: Knobs, entry: Entry | None, tuned: bool) -> Decision:
        if tuned and not entry and (own := look_up(self._program, self._target, signature(region, self._sizes))):
            try:
                return Decision(self.survey(region, own.knobs).best(), own.knobs, own)
            except Unsupported as refusal:
                _warn_stale(own, refusal)
        return Decision(self.survey(region, pins).best(), pins, entry)

    def cover(self, pins: Knobs) -> Cover:
        forms = [form for form in self._forms if pins.get(SORT) in (None, YES_NO[_sorts(form[0].program)])]
        if not forms:
            raise Unsupported(f"schedule {SORT}=yes is refused: no product here has rows that choose their weights")
        covers = [cover for outline, offers in forms for cover in self._best_cover(outline, offers, pins)]
        if not covers:
            raise Unsupported(f"schedule {FUSE}=yes is refused: no engine on {self._target.name} fuses this kernel")

        def rank(cover: Cover) -> tuple[int, float]:
            estimate_us = self._estimate_us(cover, pins)
            return -cover.insisted * (estimate_us < _REFUSED_US), estimate_us

        return covers[0] if len(covers) == 1 else min(covers, key=rank)

    def _best_cover(self, outline: Outline, every: _Offers, pins: Knobs) -> Iterator[Cover]:
        wanted = pins.get(FUSE)
        offers = {
            anchor: [offer for offer in offers if YES_NO[offer[1].fuses] == wanted] or offers
            for anchor, offers in every.items()
        }
        taken: dict[Node, int] = {}
        best = _cut(outline, offers, taken, every)
        for anchor in offers:
            for number in range(1, len(offers[anchor])):
                trial = _cut(outline, offers, {**taken, anchor: number}, every)
                shape, claim = offers[anchor][number]
                is_settled = anchor in taken and offers[anchor][taken[anchor]][1].insists
                to_beat = max(self._estimate_us(best, pins), _REFUSED_US * (claim.insists and not is_settled))
                # If nothing obeys the pins, the refusal should come from the engine that they name.
                is_named = to_beat >= _REFUSED_US and any(x.name == pins.get("engine") for x in SHAPES[shape].engines)
                if self._estimate_us(trial, pins) < to_beat or (is_named and anchor not in taken):
                    best, taken[anchor] = trial, number
        if len(outline.outputs) > 1 and any(map(plain_sum, outline.program.results)):
            trial = _cut(outline, offers, taken, every, tallies=True)
            best = trial if self._estimate_us(trial, pins) < min(self._estimate_us(best, pins), _REFUSED_US) else best
        if best.fuses or wanted != "yes":
            yield best

    def _estimate_us(self, cover: Cover, pins: Knobs) -> float:
        bound = self._bound(cover, pins)
        try:
            found = [self.survey(region, self._pins(region, bound, pins)).candidates for region in cover.regions]
        except Unsupported:
            return math.inf
        return sum(candidates[0][1].estimate_us if candidates else _REFUSED_US for candidates in found)

    def _bound(self, cover: Cover, pins: Knobs) -> list[Region]:
        """The regions that a `schedule` line is about: of those that have its knobs, the products, or the largest."""

        def weight(region: Region) -> tuple[int, int]:
            found = [x for x in region.program.nodes if isinstance(x, Collective)]
            dims = found[-1].space if found else region.program.outputs[0].dims
            rank = max((1 + (not isinstance(x, Reduce)) for x in found), default=0)
            return rank, math.prod(self._sizes[dim] for dim in dims)

        products = [region for region in cover.regions if region.program.products]
        knobs = {name: value for name, value in pins.items() if name not in SEARCH_KNOBS}
        able = [region for region in products or cover.regions if has_knobs(region, knobs)] or products or cover.regions
        return list(able) if products else [max(able, key=weight)]

    def _pins(self, region: Region, bound: Sequence[Region], pins: Knobs) -> Knobs:
        return {
            name: x
            for name, x in pins.items()
            if name not in SEARCH_KNOBS and (region in bound or name in COMMON_KNOBS)
        }


def _cut(
    outline: Outline, offers: _Offers, taken: Mapping[Node, int], every: _Offers | None = None, tallies: bool = False
) -> Cover:
    """A claim that reaches into an earlier one gives way to its anchor's plainest."""
    claims: dict[Node, tuple[str, Claim]] = {}
    owned: set[Node] = set()
    for anchor in (anchor for anchor in outline.anchors if anchor not in owned):
        shape, claim = offers[anchor][taken.get(anchor, 0)]
        shape, claim = (every or offers)[anchor][0] if claim.owned & owned else (shape, claim)
        claims[claim.runs_at or anchor] = shape, claim
        owned |= claim.owned
    return cut(outline, _in_order([claims[anchor] for anchor in outline.anchors if anchor in claims]), tallies)


def _in_order(claims: list[tuple[str, Claim]]) -> list[tuple[str, Claim]]:
    """A claim goes ahead of any that reads what it owns, as attention does for its logsumexp."""
    owners = {node: place for place, (_, claim) in enumerate(claims) for node in claim.owned}
    seen: set[int] = set()

    def placed(place: int) -> Iterator[tuple[str, Claim]]:
        if place not in seen:
            seen.add(place)
            reached = walk(claims[place][1].stores, stop=lambda node: owners.get(node, place) != place)
            for other in sorted({owners.get(node, place) for node in reached}):
                yield from placed(other)
            yield claims[place]

    return [pair for place in range(len(claims)) for pair in placed(place)]


def _sorts(program: Program) -> bool:
    return any(isinstance(node, Sort) for node in program.nodes)


def _warn_stale(entry: Entry, refusal: Unsupported) -> None:
    message = f"{entry.at}: this entry no longer applies, and is passed over: {refusal}"
    warnings.warn(message, StaleTuningWarning, stacklevel=1)
