"""A stable sort of rows into a few groups, in one launch. Each block looks through all the rows for one group's."""

import itertools
from dataclasses import dataclass
from functools import partial

from kgen.emit.addressing import Indices
from kgen.engines import cost
from kgen.engines.contraction.operands import value_lines
from kgen.engines.draft import INDEX_LIMIT, Draft, KernelCode
from kgen.engines.indexed import launches
from kgen.engines.maps.cost import block_refusal
from kgen.engines.schedule import Answers, Engine, Rejection, Request
from kgen.normal.contraction import Operand
from kgen.normal.indexed import Sorting
from kgen.normal.loops import dims_of, extent_of
from kgen.plan import Tiling
from kgen.symbolic import ceil_div

_MOST_UNROLL = 16  # the rows that a thread loads at once, each of which has a bit in a word


@dataclass(frozen=True)
class _Code(KernelCode):
    template = "indexed/count.j2"
    each: int
    key_type: str
    key: list[str]  # these declare `value`, the key of `row`
    rows: str
    groups: str
    end: str | None  # the address of that of `group`
    move: list[str]  # these store that `source` goes to `place`


def _propose(form: Sorting, request: Request) -> Answers:
    target, rows, groups = request.target, extent_of(form.rows)(request.values), extent_of(form.groups)(request.values)
    for threads, unroll in itertools.product(
        request.options("threads", (64, 256, 1024)), request.options("unroll", (2, 8))
    ):
        knobs = {"threads": threads, "unroll": unroll}
        if reason := f"unroll is at most {_MOST_UNROLL}" if unroll > _MOST_UNROLL else block_refusal(target, threads):
            yield Rejection(knobs, reason)
            continue
        rounds = ceil_div(rows, threads * unroll)
        time_us = launches.launch_us(
            target,
            groups + 1,
            threads,
            instructions=60 + threads // 16 + rounds * (40 + 14 * unroll),
            latency_us=launches.MEMORY_LATENCY_US + 2 * rounds * launches.CACHE_LATENCY_US,
        )
        yield cost.guess("count", knobs, {"count": time_us}, partial(_lower, form, threads, unroll))


def _lower(form: Sorting, threads: int, unroll: int, draft: Draft) -> None:
    rows, groups, key = extent_of(form.rows), extent_of(form.groups), form.key
    draft.require([*form.conditions, rows.at_most(INDEX_LIMIT)])
    draft.label = f"count_{key.value.dtype}"
    run = draft.target.lanes * unroll
    draft.tilings += [Tiling(dims_of(form.rows), run, threads * unroll + 1), Tiling(dims_of(form.groups), 4, 9)]
    params = draft.params([*key.leaves.values(), *(access for _, access in form.stores)])
    reading, operand = Indices(params, {"row": form.merged_rows}), Operand(key.value, key.value.dtype, key.leaves)
    ends = [Indices(params, {"group": form.groups}).address("ends", x, True) for y, x in form.stores if not y.along]
    source, place = (Indices(params, {index: form.rows}) for index in ("source", "place"))
    move = [*source.split("source"), *place.split("place")]
    for node, access in form.stores:
        at, what = (place, source) if node.gives == "sources" else (source, place)
        value = next((what.name(loop) for loop in form.rows if loop.dims == (node.along,)), "0")
        move += [f"store({at.address(node.gives, access, True)}, single({value}));"] if node.along else []
    code = _Code(
        each=unroll,
        key_type=key.value.dtype.name,
        key=[*reading.declarations(key.leaves.values()), *value_lines(draft, reading, "key", operand, None, 1)],
        rows=params.count("rows", rows),
        groups=params.count("groups", groups),
        end=next(iter(ends), None),
        move=move,
    )
    draft.launch("count", code, params, blocks=groups + 1, threads=threads, shared_bytes=8 * threads // 32)


ENGINE = Engine("count", {"threads": 1, "unroll": 1}, _propose)
