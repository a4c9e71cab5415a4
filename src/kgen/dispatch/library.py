"""Picks the instances that a library holds for a kernel: the tuned ones, and enough others for any valid call."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kgen.dispatch.ranges import range_variants
from kgen.dispatch.variants import Tier, Variant
from kgen.engines.pins import pinned
from kgen.engines.schedule import FUSE, Candidate
from kgen.engines.select import Survey
from kgen.errors import Error, Unsupported
from kgen.model.graph import Concat, Load, Pick, Unfold, walk
from kgen.model.problem import Ranges, complete, geometry_values
from kgen.model.program import Program
from kgen.partition.memory import joined
from kgen.partition.search import Search, choose
from kgen.plan import Choice, Part, plan_values
from kgen.symbolic import Values, ceil_div
from kgen.tables.targets import Target

_SCALES = (1 / 64, 1 / 8, 8)  # of the first dimension, which is usually the one that varies from call to call
_GROWTHS = (1, 4, 32)  # of any dimension, for instances that take only so much of it
_EXTREMES = (0, 1, 2, 16, 1009, (1 << 20) + 7, (1 << 29) + 11)
_MANY_TAPS = 67  # a window of fewer gets an instance that is made for just those
_PAST_32_BITS = 1 << 33
_WIDE = {"offsets": "wide"}


@dataclass(frozen=True)
class _Call:
    sizes: Values
    addresses: Values

    def suits(self, choice: Choice) -> bool:
        return choice.plan.accepts(plan_values(self.sizes, choice.instance.target.sm_count, self.addresses))


def variants_of(
    program: Program, listed: Sequence[Values], target: Target, tuned: bool, ranges: Sequence[Ranges] = ()
) -> list[Variant]:
    """`ranges` are those of each of the listed sizes, which are their upper ends."""
    aligned = dict.fromkeys(program.tensors, 0)
    unaligned = {name: tensor.dtype.bytes for name, tensor in program.tensors.items()}
    variants = [Variant(_listed(program, sizes, target, tuned), Tier.LISTED, sizes) for sizes in listed]
    for top, own in zip(listed, ranges, strict=False):
        variants += range_variants(program, top, own, target, tuned)[1:]

    def add(calls: Iterator[_Call], tier: Tier, always: bool = False) -> None:
        for call in calls:
            if always or not any(call.suits(variant.choice) for variant in variants):
                with contextlib.suppress(Unsupported):  # then Python could not make this call either
                    choice = choose(
                        program, call.sizes, target, _WIDE if tier == Tier.GENERAL else {}, call.addresses, tuned
                    )
                    variants.append(Variant(choice, tier, call.sizes))

    taps = {window.tap for window in program.windows}
    dims = [dim for dim in program.free if dim not in taps and dim not in program.stride_names]
    first, planned = listed[0], [variant.sizes for variant in variants]
    for dim in dims[:1]:
        extents = [int(first[dim] * scale) for scale in _SCALES]
        far = [x for x in extents if x and not any(x / 3 < sizes[dim] < x * 3 for sizes in planned)]
        add(_calls(program, first, [{dim: x} for x in far], aligned), Tier.LISTED, always=True)
    others = [{dim: (first[dim] * scale + odd) | odd} for scale in _GROWTHS for odd in (0, 1) for dim in dims]
    add(_calls(program, first, others, aligned), Tier.IRREGULAR)
    add(_calls(program, first, [{}], unaligned), Tier.IRREGULAR)
    probes = list(_probes(program, unaligned))
    for call in (*probes[:1], *probes[-1:], *(x for large in probes[-1:] for x in _against_picks(program, large))):
        with contextlib.suppress(Unsupported):
            variants.append(_most_general(program, target, call, probes))
    add(iter(probes), Tier.GENERAL)
    return variants


def _listed(program: Program, sizes: Values, target: Target, tuned: bool) -> Choice:
    choices = (choose(program, sizes, target, pins, tuned=tuned) for pins in pinned(program.kernel, target))
    return min(choices, key=lambda choice: choice.estimate_us)


def _calls(program: Program, base: Values, changes: Sequence[Mapping[str, int]], addresses: Values) -> Iterator[_Call]:
    """Those of the changed sizes that are valid. Named strides are made anew, to leave an odd gap."""
    for change in changes:
        sizes = {**base, **change}
        with contextlib.suppress(Error):
            for name, extent in program.derived.items():
                sizes[name] = extent(sizes)
            for tensor in program.tensors.values():
                for index, axis in reversed(list(enumerate(tensor.axes))):
                    if axis.stride in program.stride_names:
                        inner = zip(tensor.shape[index + 1 :], tensor.axis_strides[index + 1 :], strict=True)
                        dense = max(((extent * stride)(sizes) for extent, stride in inner), default=1)
                        sizes[str(axis.stride)] = max(sizes[str(axis.stride)], dense | any(addresses.values()))
            yield _Call(complete(program, sizes), addresses)


def _probes(program: Program, addresses: Values) -> Iterator[_Call]:
    """Calls that between them offend what an instance might assume. The first is small, and the last is large."""
    taps = {window.tap for window in program.windows}
    # With many dimensions, each must be short.
    extents = itertools.cycle((37, 43, 53, 61, 71) if len(program.free) <= 4 else (3, 5, 7))
    base = {name: 3 if name in taps else next(extents) for name in program.free}
    base |= {window.image: 23 for window in program.windows}
    base |= {rule.left.name: 2 for rule in program.rules if not rule.equal}
    rank = program.spatial_rank
    base |= geometry_values(rank, {"stride": 3, "dilation": 2, "pad": 2})
    changes: list[Mapping[str, int]] = [{}]
    changes += [{name: extent} for extent in _EXTREMES for name in program.free]
    changes += [dict.fromkeys(pair, (1 << 16) + 1) for pair in itertools.combinations(program.free[:4], 2)]
    for stride, dilation, pad in ((1, 1, 0), (2, 1, 1), (2, 2, 0), (9, 1, 3), (1, 130, 130)):
        changes.append(geometry_values(rank, {"stride": stride, "dilation": dilation, "pad": pad}))
    large = {name: 100_003 if len(base) <= 3 else 2 * base[name] + 1 for name in program.free}
    for window in (x for node in program.nodes if isinstance(node, Unfold) for x in node.windows):
        large |= {dim: n for dim, n in ((window.tap, _MANY_TAPS), (window.image, 5 * _MANY_TAPS)) if dim in large}
    changes.append(large)
    return _calls(program, base, changes, addresses)


def _against_picks(program: Program, large: _Call) -> Iterator[_Call]:
    """Calls that deny an instance a slice that stays inside, and then positions that fit 32 bits too."""
    if not any(isinstance(node, Pick | Unfold | Concat) for node in program.nodes):
        return
    picks = (pair for node in program.nodes if isinstance(node, Pick) for pair in node.positions.items())
    sliced = {dim for dim, position in picks if not any(isinstance(x, Load) for x in walk([position]))}
    output = program.outputs[0]
    for call in _calls(program, large.sizes, [dict.fromkeys(sliced & set(program.free), 2)], large.addresses):
        yield call
        factor = ceil_div(_PAST_32_BITS, max(1, output.span(call.sizes)))
        huge = [{dim: call.sizes[dim] * factor} for dim in output.dims if dim in program.free]
        yield from _calls(program, call.sizes, huge[:1], call.addresses)


def _most_general(program: Program, target: Target, call: _Call, probes: Sequence[_Call]) -> Variant:
    search = Search(program, call.sizes, target, call.addresses)
    cover = search.cover({**_WIDE, FUSE: "no"})
    parts = [_most_general_part(search.survey(region, _WIDE), probes) for region in cover.regions]
    schedule = "; ".join(part.schedule for part in parts)
    choice = joined(parts, cover.temporaries, schedule, plan_values(call.sizes, target.sm_count, {}))
    return Variant(choice, Tier.GENERAL, call.sizes)


def _most_general_part(answers: Survey, probes: Sequence[_Call]) -> Part:
    """Of the fastest instance of each style, the one that accepts the most probes."""
    styles: dict[Hashable, tuple[str, Candidate]] = {}
    for engine, candidate in answers.candidates:
        # Which knobs are in use decides what an instance accepts; their amounts seldom do.
        style = (x if isinstance(x, str) else x == 1 for x in candidate.knobs.values())
        styles.setdefault((engine, *style), (engine, candidate))
    found = []
    for engine, candidate in styles.values():
        with contextlib.suppress(Unsupported):
            found.append(answers.lower(engine, candidate))
    aligned = dict.fromkeys(answers.region.program.tensors, 0)
    calls = [_Call(probe.sizes, aligned | dict(probe.addresses)) for probe in probes]
    return max(found or [answers.best()], key=lambda part: sum(call.suits(part.alone) for call in calls))
