"""The fold that applies an operand's factors after each step, where they are constant over it."""

import functools
import math
from dataclasses import dataclass, replace

from kgen.emit.expression import scalar_code
from kgen.emit.params import Params
from kgen.engines.contraction.wgmma.factors import INSTRUCTION_K, Fetch, constancy, fetch_of, longest_run, part_of
from kgen.engines.draft import Draft
from kgen.engines.schedule import Request
from kgen.model import build
from kgen.model.graph import Product, uncast
from kgen.normal.contraction import Contraction, Operand
from kgen.normal.loops import extent_of
from kgen.normal.precision import factors_of, operand_types
from kgen.tables.dtypes import F32

_FRAGMENT_COLUMNS = 8  # of which a thread has 2


@dataclass(frozen=True)
class ScaleCode:
    fetch: Fetch
    lines: list[str]  # these return the scale


@dataclass(frozen=True)
class ScalingCode:
    """What `contraction/wgmma/folds/scaled.j2` spells out."""

    rows: ScaleCode
    columns: ScaleCode
    span: int  # the columns that share a scale; 1 if they are fewer than a fragment has
    count: int  # a thread's scales of columns
    end: str  # of k


@dataclass(frozen=True)
class Scaling:
    form: Contraction  # of the operands without their factors
    rows: Operand
    columns: Operand
    run: int  # of k, over which the factors are constant
    column_run: int

    def _span(self, block_n: int) -> int:
        span = math.gcd(self.column_run, block_n) if self.columns.loads else block_n
        return span if span >= _FRAGMENT_COLUMNS else 1

    def column_scales(self, block_n: int) -> int:
        return block_n // (span if (span := self._span(block_n)) > 1 else _FRAGMENT_COLUMNS // 2)

    def registers(self, blocks: int, block_n: int) -> int:
        """For the scales and their places, beyond those of two rows and three columns."""
        return 8 * (blocks - 1) + 4 * max(0, self.column_scales(block_n) - 3)

    def lower(self, draft: Draft, params: Params, block_n: int, block_k: int) -> ScalingCode:
        form, span = self.form, self._span(block_n)
        draft.require(constancy(self.columns.loads.values(), form.n, span))

        def code(name: str, row: str, scale: Operand) -> ScaleCode:
            groups = {"batch": form.batch, row: form.m if row == "m" else form.n, "k": form.k}
            fetch = fetch_of(draft, params, name, scale.loads, groups, block_k)
            lines, (value,) = scalar_code([scale.value], fetch.leaves, params)
            return ScaleCode(fetch, [*lines, f"return {value};"])

        end = params.count("k", extent_of(form.k))
        rows, columns = code("row", "m", self.rows), code("column", "n", self.columns)
        return ScalingCode(rows, columns, span, self.column_scales(block_n), end)


def scaling_of(form: Contraction, request: Request) -> Scaling | None:
    """If the operands are f32 only by their factors, and tensor cores take what is left of them."""
    product = form.epilogue.product
    if form.a.dtype != F32 or form.a.twin or form.b.twin or not isinstance(product, Product):
        return None
    cores, scales = [], []
    for operand in (form.a, form.b):
        factors = [part_of(operand, factor) for factor in factors_of(operand.value)]
        moving = [x for x in factors if not request.holds(constancy(x.loads.values(), form.k, INSTRUCTION_K))]
        if len(moving) != 1:
            return None
        others = [build.cast(x.value, F32) for x in factors if x is not moving[0]] or [build.constant(1, F32)]
        cores.append(part_of(operand, uncast(moving[0].value)))
        scales.append(part_of(operand, functools.reduce(functools.partial(build.apply, "*"), others)))
    types = operand_types(replace(product, args=tuple(core.value for core in cores)))
    if types[0] == F32:
        return None
    parts = zip(cores, types, (form.a, form.b), strict=True)
    a, b = (replace(core, dtype=dtype, is_picked=whole.is_picked) for core, dtype, whole in parts)
    run = longest_run(request.holds, (access for scale in scales for access in scale.accesses), form.k)
    column_run = longest_run(request.holds, scales[1].accesses, form.n)
    return Scaling(replace(form, a=a, b=b), scales[0], scales[1], run, column_run)
