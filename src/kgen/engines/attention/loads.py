"""How the portable kernel brings q, k and v to shared memory: copied as they are, or worked out in registers."""

from dataclasses import dataclass, replace

from kgen.emit.expression import vector_code
from kgen.emit.vectors import run_conditions, widest_run
from kgen.engines.attention.writing import Writer
from kgen.model import build
from kgen.normal.attention import AXES, Attention, Scored
from kgen.normal.loops import Access, Group, innermost
from kgen.symbolic import ZERO, Int
from kgen.tables.dtypes import DType
from kgen.tables.targets import Target

_COPY_BYTES = 16
_LINE_BYTES = 128  # that neighbouring threads read of one row


@dataclass(frozen=True)
class Load:
    name: str
    dtype: DType
    indices: str  # the names of its row and its column
    rows: int
    columns: int
    run: int  # the elements that a thread moves at once
    across: int  # the threads that share a row
    copies: bool
    may_miss: bool  # a row may be picked from outside its tensor
    lines: list[str]  # the body of `find_<name>` if it copies, and else of `read_<name>`


def _channels(form: Scored, name: str) -> Group:
    return form.e if AXES[name][1] == "e" else form.d


def copy_conditions(form: Scored, name: str, dtype: DType, target: Target) -> list[Int]:
    """When each row is one aligned run in memory, of the type that is multiplied."""
    operand = form.operands[name]
    access, channels = operand.loads.get(operand.value), _channels(form, name)
    if not target.has("cp_async") or not access or access.counts or access.dtype != dtype or len(channels) != 1:
        return [ZERO]
    if any(channels[0] in lookup.loops for lookup in access.lookups):
        return [ZERO]
    return run_conditions(access, (), channels[0], _COPY_BYTES // dtype.bytes)


def sharing_conditions(form: Attention) -> list[Int]:
    """When v is the first channels of k, as in latent attention, so that one tile serves both."""
    k, v = form.k.loads.get(form.k.value), form.v.loads.get(form.v.value)
    if not k or not v or len(form.d) != 1 or len(form.e) != 1 or k.pointer != v.pointer:
        return [ZERO]
    of_k, of_v = k.base or k.offset, v.base or v.offset
    picks = [[(x.position, x.stride, x.limit) for x in access.lookups] for access in (k, v)]
    if picks[0] != picks[1] or any(form.d[0] in x.loops or form.e[0] in x.loops for x in k.lookups):
        return [ZERO]
    same = [of_k.along(loop).equals(of_v.along(loop)) for loop in (*form.batch, *form.n)]
    same += [of_k.constant.equals(of_v.constant), of_k.along(form.d[0]).equals(of_v.along(form.e[0]))]
    return [*same, form.e[0].extent.at_most(form.d[0].extent)]


def load(writer: Writer[Scored], name: str, dtype: DType, rows: int, columns: int) -> Load:
    form, draft = writer.form, writer.draft
    operand = form.operands[name]
    if copies := draft.assume(copy_conditions(form, name, dtype, draft.target)):
        run, lines = _COPY_BYTES // dtype.bytes, _find(writer, name, operand.loads[operand.value])
    else:
        along = innermost(_channels(form, name))
        run = min(16, widest_run(draft.assume, operand.main, operand.loads.values(), along))
        # By way of the accumulator's type, from which narrow floats convert two at a time.
        value = operand.value if operand.value.dtype == dtype else build.cast(operand.value, form.accumulator)
        lines, names = writer.vectors(writer.indices("batch", *AXES[name]), [operand.value], {}, run=(along, run))
        lines += [*vector_code({"y": build.cast(value, dtype)}, names, run, writer.params), "return y;"]
    across = min(32, _LINE_BYTES // (run * (operand.main.dtype if operand.main else dtype).bytes))
    while across >= 2 * columns // run:
        across //= 2
    may_miss = any(access.lookups for access in operand.loads.values())
    return Load(name, dtype, AXES[name], rows, columns, run, across, copies, may_miss, lines)


def _find(writer: Writer[Scored], name: str, access: Access) -> list[str]:
    row = AXES[name][0]
    indices, params = writer.indices("batch", row), writer.params
    start = replace(access, offset=access.base or access.offset, lookups=(), base=None)
    lines, positions = writer.positions(indices, access.lookups, [start])
    address, tests = indices.address(name, start), []
    for number, (lookup, position) in enumerate(zip(access.lookups, positions, strict=True)):
        lines.append(f"const {lookup.position.dtype} at{number} = {position};")
        tests.append(f"is_inside(at{number}, {params.offset(f'{name}_limit', lookup.limit)})")
        address += f" + {params.offset_type}(at{number}) * {params.offset(f'{name}_pitch', lookup.stride)}"
    return [*lines, f"return {' && '.join(tests)} ? {address} : nullptr;" if tests else f"return {address};"]
