"""Scales, zero points and whatever else is constant over runs of k. Consumers read them from global memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from kgen.emit.addressing import Indices
from kgen.emit.params import Params
from kgen.emit.vectors import load_text
from kgen.engines.draft import Draft
from kgen.model.graph import Apply, Const, Node, uncast, walk
from kgen.normal.contraction import Operand
from kgen.normal.loops import Access, Affine, Assume, Group, Lookup, Loop, extent_of
from kgen.symbolic import ONE, Int

INSTRUCTION_K = 16  # of one wgmma on 16-bit operands
LONGEST_RUN = 256


def part_of(operand: Operand, value: Node) -> Operand:
    """Another value of the same loads."""
    return Operand(value, value.dtype, {x: operand.loads[x] for x in walk([value]) if x in operand.loads})


def constancy(accesses: Iterable[Access], group: Group, run: int) -> list[Int]:
    """The conditions under which accesses stay put in each aligned run of a group's flat index."""
    found = []
    for access in accesses:
        found += _stays(access.base or access.offset, group, run)
        found += [condition for lookup in access.lookups for condition in _position_stays(lookup, group, run)]
    return found


def _stays(affine: Affine, group: Group, run: int) -> list[Int]:
    places = [place for place, loop in enumerate(group) if loop in affine.coefficients]
    return [extent_of(group[places[-1] + 1 :]).multiple_of(run)] if places else []


def _position_stays(lookup: Lookup, group: Group, run: int) -> list[Int]:
    def is_block(node: Node) -> bool:
        """As in `index(k) // 128`."""
        if not isinstance(node, Apply) or node.function.name != "//" or len(group) != 1 or group[0].is_ragged:
            return False
        index, length = lookup.leaves.get(uncast(node.args[0])), uncast(node.args[1])
        counts_up = index is not None and index.counts and dict(index.offset.coefficients) == {group[0]: ONE}
        return counts_up and isinstance(length, Const) and length.value > 0 and length.value % run == 0

    reached = walk([lookup.position], stop=is_block)
    return constancy((lookup.leaves[node] for node in reached if node in lookup.leaves), group, run)


def longest_run(holds: Assume, accesses: Iterable[Access], group: Group) -> int:
    """A power of two."""
    accesses, run = list(accesses), LONGEST_RUN
    while run > 1 and not holds(constancy(accesses, group, run)):
        run //= 2
    return run


@dataclass(frozen=True)
class Fetch:
    """What `contraction/wgmma/factors.j2` spells out: functions that read some runs' values for one row."""

    name: str
    row: str  # m or n
    width: int  # runs
    offset_type: str
    starts: list[str]  # the part of each plain load's offset that the row decides
    finding: list[str]  # the statements before those
    members: list[str]
    declarations: list[str]
    values: list[str]
    scattered: list[str]  # the addresses that are in another cache line for each run
    leaves: Mapping[Node, str]  # the C++ of each load's value in run `i` of `read`


def fetch_of(
    draft: Draft,
    params: Params,
    name: str,
    loads: Mapping[Node, Access],
    groups: Mapping[str, Group],  # the batch, the rows and k
    run: int,
    runs: int = 1,  # in a step
) -> Fetch:
    (_, row, _), indices, k = groups, Indices(params, groups), groups["k"]
    draft.require(constancy(loads.values(), k, run))
    along, width = _vector(draft, loads.values(), k, run, runs)
    starts: list[str] = []
    members, values, scattered, of_rows, of_steps = [], [], [], [], []
    for number, (node, access) in enumerate(loads.items()):
        label, count = f"{name}{number}", width if along in access.offset.coefficients else 1
        members.append(f"{'Nibbles' if _is_nibbles(access) else 'Vec'}<{node.dtype}, {count}> x{number};")
        if not access.is_affine:
            values.append(load_text(draft.assume, indices, label, access, along, count))
            of_steps.append(access)
            continue
        moving = {loop: x for loop, x in access.offset.coefficients.items() if loop in k}
        still = {loop: x for loop, x in access.offset.coefficients.items() if loop not in k}
        of_rows.append(replace(access, offset=Affine(still, access.offset.constant)))
        of_steps.append(replace(access, offset=Affine(moving)))
        address = (
            f"{params.pointer(label, access)} + (at.starts[{len(starts)}] + {indices.offset(label, of_steps[-1])})"
        )
        starts.append(indices.offset(label, of_rows[-1]))
        values.append(f"load{'_nibbles' * _is_nibbles(access)}<{count}>({address})")
        if moving and ONE not in moving.values():
            scattered.append(f"({address}).byte" if access.dtype.is_packed else address)
    last_k = f"{indices.extent('k')} - {run * width if width > 1 else 1}"
    finding = [f"{row} = minimum({row}, {indices.extent(row)} - 1);", *indices.declarations(of_rows)]
    declarations = [f"k = minimum(k, {last_k});", *indices.declarations(of_steps)]
    leaves = {
        node: f"read.x{i}[{'i' if along in x.offset.coefficients else 0}]" for i, (node, x) in enumerate(loads.items())
    }
    return Fetch(
        name, row, width, params.offset_type, starts, finding, members, declarations, values, scattered, leaves
    )


def _is_nibbles(access: Access) -> bool:
    return access.dtype.is_packed and access.is_affine


def _vector(draft: Draft, accesses: Iterable[Access], k: Group, run: int, runs: int) -> tuple[Loop | None, int]:
    """The loop that counts the runs, and how many of them one load can take."""
    moving = [access for access in accesses if not access.offset.coefficients.keys().isdisjoint(k)]
    for place, loop in enumerate(k if moving and all(access.is_affine for access in moving) else ()):
        for width in (width for width in (16, 8, 4, 2) if width <= runs):
            whole = [extent_of(k[place + 1 :]).equals(run), loop.extent.multiple_of(width)]
            if draft.assume([*whole, *(condition for x in moving for condition in x.aligned(loop, width))]):
                return loop, width
    return None, 1
