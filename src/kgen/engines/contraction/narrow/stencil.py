"""The stencil engine: each thread slides the filter along a strip of pixels, in registers.

It is for depthwise filters, tiny groups and few channels, which leave a matrix instruction nearly empty.
"""

import functools
import math
from collections.abc import Iterator

from kgen.engines import cost
from kgen.engines.contraction.facts import Facts, facts_of
from kgen.engines.contraction.narrow.stencil_blocking import Blocking, blockings, extents_of
from kgen.engines.contraction.narrow.stencil_lowering import lower_strips, lower_weight, output_form
from kgen.engines.contraction.narrow.stencil_terms import block_threads, strips_terms, weight_terms, weight_tiles
from kgen.engines.schedule import Candidate, Engine, Knobs, Rejection, Request
from kgen.normal.contraction import Contraction
from kgen.normal.convolution import Convolution
from kgen.symbolic import ceil_div

_MOST_CHANNELS = 16  # on the narrower side of a group


def _propose(form: Contraction, request: Request) -> Iterator[Candidate | Rejection]:
    if not isinstance(form, Convolution):
        yield Rejection({}, "it takes only convolutions whose window slides", matters=False)
        return
    extents, sums_pixels = extents_of(form.sliding, request), form.sliding.sums_pixels
    if ("rounds" if sums_pixels else "split") in request.pins:
        yield Rejection({}, "it has split in backward weight, and rounds in the other directions")
        return
    if not request.pins and min(extents.channels, extents.filters) > _MOST_CHANNELS:
        yield Rejection({}, "a group has channels enough for a tiled engine")
        return
    facts = facts_of(output_form(form), request)
    for blocking in blockings(form, request):
        shape: Knobs = {"strip": blocking.strip, "threads": blocking.threads}
        if reason := blocking.refusal():
            yield Rejection(shape, reason)
        else:
            yield from (_weight_candidates if sums_pixels else _strip_candidates)(blocking, facts, request, shape)


def _strip_candidates(
    blocking: Blocking, facts: Facts, request: Request, shape: Knobs
) -> Iterator[Candidate | Rejection]:
    x, (_, columns, channels), (units, _, _) = blocking.extents, blocking.strip, blocking.threads
    weights = x.row_taps * x.taps * blocking.chunks[2] * channels * columns * units
    shared_bytes, out_width = weights * blocking.form.accumulator.bytes, min(facts.out_width, columns)
    if shared_bytes > facts.target.shared_bytes:
        yield Rejection(shape, "a block's share of the filter does not fit in shared memory")
        return
    for rounds in request.options("rounds", (1, 2, 4, 16)):
        terms = strips_terms(blocking, facts, request, rounds, shared_bytes, out_width)
        lower = functools.partial(lower_strips, blocking, rounds, shared_bytes, out_width)
        yield cost.candidate("stencil", {**shape, "rounds": rounds}, terms, lower)


def _weight_candidates(
    blocking: Blocking, facts: Facts, request: Request, shape: Knobs
) -> Iterator[Candidate | Rejection]:
    target, (_, columns, channels) = facts.target, blocking.strip
    shared_bytes = math.prod(blocking.threads) * columns * channels * blocking.form.accumulator.bytes
    if shared_bytes > target.shared_bytes:
        yield Rejection(shape, "its sums do not fit in shared memory")
        return
    resident = cost.resident_blocks(target, block_threads(blocking, target.lanes), shared_bytes, blocking.registers)
    rounds = max(1, ceil_div(blocking.strips, blocking.threads[1]))
    fills = (target.sm_count * resident * waves // max(1, weight_tiles(blocking)) for waves in (1, 2))
    for parts in request.options(
        "split", sorted({1, *(ceil_div(rounds, ceil_div(rounds, max(1, fill))) for fill in fills)})
    ):
        terms = weight_terms(blocking, facts, request, parts, shared_bytes)
        lower = functools.partial(lower_weight, blocking, parts, shared_bytes)
        yield cost.candidate("stencil_weight", {**shape, "split": parts}, terms, lower)


ENGINE = Engine("stencil", {"strip": 3, "threads": 3, "rounds": 1, "split": 1}, _propose)
