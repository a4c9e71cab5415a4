"""The stencil engine: each thread slides the filter along a strip of pixels, in registers.

It is for depthwise filters, tiny groups and few channels, which leave a matrix instruction nearly empty.
"""

import functools
import math
from collections.abc import Iterator

from kgen.engines import cost
from kgen.engines.contraction.facts import Facts, facts_of
from kgen.engines.contraction.narrow.stencil_geometry import Geometry, extents_of, geometries
from kgen.engines.contraction.narrow.stencil_lowering import lower_strips, lower_weight, output_form
from kgen.engines.contraction.narrow.stencil_terms import block_threads, strips_terms, weight_terms, weight_tiles
from kgen.engines.schedule import Candidate, Engine, Knobs, Rejection, Request
from kgen.normal.contraction import Contraction
from kgen.normal.convolution import Convolution

_MOST_CHANNELS = 16  # on the narrower side of a group


def _propose(form: Contraction, request: Request) -> Iterator[Candidate | Rejection]:
    if not isinstance(form, Convolution):
        yield Rejection({}, "it takes only convolutions whose window slides")
        return
    extents, sums_pixels = extents_of(form.sliding, request), form.sliding.sums_pixels
    if ("rounds" if sums_pixels else "split") in request.pins:
        yield Rejection({}, "it has split in backward weight, and rounds in the other directions")
        return
    if not request.pins and min(extents.channels, extents.filters) > _MOST_CHANNELS:
        yield Rejection({}, "a group has channels enough for a tiled engine")
        return
    facts = facts_of(output_form(form), request)
    for geometry in geometries(form, request):
        shape: Knobs = {"strip": geometry.strip, "threads": geometry.threads}
        if reason := geometry.refusal():
            yield Rejection(shape, reason)
        else:
            yield from (_weight_candidates if sums_pixels else _strip_candidates)(geometry, facts, request, shape)


def _strip_candidates(
    geometry: Geometry, facts: Facts, request: Request, shape: Knobs
) -> Iterator[Candidate | Rejection]:
    x, (_, columns, channels), (units, _, _) = geometry.extents, geometry.strip, geometry.threads
    weights = x.row_taps * x.taps * geometry.chunks[2] * channels * columns * units
    shared_bytes, out_width = weights * geometry.form.accumulator.bytes, min(facts.out_width, columns)
    if shared_bytes > facts.target.shared_bytes:
        yield Rejection(shape, "a block's share of the filter does not fit in shared memory")
        return
    for rounds in request.options("rounds", (1, 2, 4, 16)):
        terms = strips_terms(geometry, facts, request, rounds, shared_bytes, out_width)
        lower = functools.partial(lower_strips, geometry, rounds, shared_bytes, out_width)
        yield cost.candidate("stencil", {**shape, "rounds": rounds}, terms, lower)


def _weight_candidates(
    geometry: Geometry, facts: Facts, request: Request, shape: Knobs
) -> Iterator[Candidate | Rejection]:
    target, (_, columns, channels) = facts.target, geometry.strip
    shared_bytes = math.prod(geometry.threads) * columns * channels * geometry.form.accumulator.bytes
    if shared_bytes > target.shared_bytes:
        yield Rejection(shape, "its sums do not fit in shared memory")
        return
    resident = cost.resident_blocks(target, block_threads(geometry, target.lanes), shared_bytes, geometry.registers)
    rounds = max(1, -(-geometry.strips // geometry.threads[1]))
    fills = (target.sm_count * resident * waves // max(1, weight_tiles(geometry)) for waves in (1, 2))
    for parts in request.options("split", sorted({1, *(-(-rounds // -(-rounds // max(1, fill))) for fill in fills)})):
        terms = weight_terms(geometry, facts, request, parts, shared_bytes)
        lower = functools.partial(lower_weight, geometry, parts, shared_bytes)
        yield cost.candidate("stencil_weight", {**shape, "split": parts}, terms, lower)


ENGINE = Engine("stencil", {"strip": 3, "threads": 3, "rounds": 1, "split": 1}, _propose)
