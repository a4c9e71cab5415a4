"""Writes one oneDNN matmul as a kernel and a size, in oneDNN's order of operations."""

import functools
import math
import string
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kgen.errors import Unsupported
from kgen.importers.benchdnn import post_ops
from kgen.importers.benchdnn.case import Case, Eltwise, Quantity
from kgen.importers.benchdnn.draft import Draft, call
from kgen.importers.benchdnn.groups import ends_of
from kgen.importers.benchdnn.layouts import GROUPS, Frame, axis_order, frames, masked, table_axes
from kgen.model.syntax import Axis, Call, Expr, Kernel, Name, Number, Output, Setting
from kgen.tables.dtypes import BF16, DTYPES, F16, F32, S8, DType, promote

_TENSORS = ("src", "wei", "dst")
_SMALL_ZERO_POINT = 2048 - 255  # f16 holds every whole number up to 2048


@dataclass(frozen=True)
class _Factor:
    """An operand of the product, with its zero point and any scale that varies along k."""

    value: Expr
    stored: DType
    dtype: DType
    outer_scale: Expr | None  # constant along k, so applied after the sum


def lower(case: Case) -> tuple[Kernel, tuple[Setting, ...]]:
    ends = ends_of(case)
    if case.grouped and case.grouped.axis and not case.strides[0]:
        case = replace(case, src_tag="ba")  # each group's terms lie together
    _check_runtime_dims(case)
    if DTYPES[case.dtypes[2]].bits < 8:
        raise Unsupported(f"kgen reads {case.dtypes[2]} and cannot write it")
    draft, frame = Draft(), frames(case)
    for index, name in enumerate(_TENSORS[:2]):
        draft.tensor(name, case.dtypes[index], frame[name], case.tags[index], case.strides[index])
    axes = draft.axes("dst", frame["dst"], case.dst_tag, case.strides[2])
    own = _declare_groups(draft, case, frame, ends) if ends else None
    factors = [_factor(draft, case, name, frame[name]) for name in _TENSORS[:2]]
    factors = [replace(x, value=call("where", own, x.value, Number(0))) if own else x for x in factors]
    _check_accumulation(case, factors)
    product, modes = _product(case, factors)
    if ends and (summed := frame["src"][-1]):
        product = replace(product, over=tuple(summed.parts))
    value = _epilogue(draft, case, product, factors, frame["dst"])
    kernel = Kernel(
        "_".join([*_signature(case), *draft.features, *modes]),
        tuple(sorted(draft.operands.values(), key=lambda operand: operand.axes is None)),
        (Output("dst", case.dtypes[2], axes, value), *draft.outputs),
        tuple(draft.lets.values()),
        tuple(map(Name, modes)),
    )
    dimensions = (*draft.groups, *frame["dst"], frame["src"][-1])
    sizes = {name: extent for dim in dimensions if dim for name, extent in dim.parts.items()}
    return kernel, tuple(Setting(*item) for item in (*sizes.items(), *draft.values.items()))


def _declare_groups(draft: Draft, case: Case, frame: Mapping[str, Frame], ends: tuple[int, ...]) -> Name | None:
    """Where the groups lie along k, it returns the test that says which terms are a group's own."""
    assert case.grouped
    ragged = frame["src"][case.grouped.axis]
    if not ragged or ragged.groups:
        raise Unsupported("the axis that --grouped cuts cannot have groups of scales or zero points too")
    draft.values["ends"] = ends if ends[1:] else ends[0]
    group = Call("segment", (draft.declare("ends", "s32", (Axis((GROUPS,)),)),), (GROUPS,), (ragged.name,))
    if case.grouped.axis:
        return draft.let("own", call("==", group, call("index", Name(GROUPS))))
    draft.group, draft.groups = draft.let("group", group), frame["wei"][:1]
    return None


def _signature(case: Case) -> list[str]:
    orders = [
        "".join(string.ascii_lowercase[axis] for axis in axis_order(tag, strides, len(case.shapes[name]), name))
        for tag, strides, name in zip(case.tags, case.strides, _TENSORS, strict=True)
    ]
    return [
        *(case.dtypes if len(set(case.dtypes)) > 1 else case.dtypes[:1]),
        *(orders[:2] if string.ascii_lowercase.startswith(orders[2]) else orders),
        *(["strided"] if any(case.strides) else []),
        *([f"grouped_{'mk'[case.grouped.axis]}"] if case.grouped else []),
        *(["broadcast"] if case.src[:-2] != case.wei[:-2] and not case.grouped else []),
        *(["scaled"] if case.scales or case.output_scale else []),
        *(["zp"] if case.zero_points else []),
    ]


def _bias_word(case: Case) -> str:
    columns = 1 << (case.rank - 1)
    words = {0: "scalar_bias", columns // 2: "row_bias", columns: "bias", 2 * columns - 1: "full_bias"}
    mask = case.bias_mask % (2 * columns)
    return words.get(mask, f"bias{mask}")


def _of(quantities: tuple[Quantity, ...], tensor: str) -> Quantity | None:
    return next((quantity for quantity in quantities if quantity.argument == tensor), None)


def _declare(draft: Draft, name: str, quantity: Quantity, frame: Frame) -> Expr:
    if quantity.mask != 0:
        return draft.of_group(draft.declare(name, quantity.dtype, table_axes(quantity, frame)))
    return draft.scalar(name, quantity.value, quantity.dtype)


def _factor(draft: Draft, case: Case, tensor: str, frame: Frame) -> _Factor:
    value = draft.of_group(Name(tensor))
    dtype = stored = DTYPES[case.dtypes[_TENSORS.index(tensor)]]
    if zero_point := _of(case.zero_points, tensor):
        value, dtype = call("-", value, _declare(draft, f"{tensor}_zp", zero_point, frame)), dtype.work
    scale = _of(case.scales, tensor)
    factor = _declare(draft, f"{tensor}_scale", scale, frame) if scale else None
    if scale and factor and table_axes(scale, frame)[-1 if tensor == "src" else -2].dims:
        return _Factor(call("*", value, factor), stored, promote(dtype, F32), None)
    if zero_point and (narrow := _difference_type(case, stored, zero_point)):
        value, dtype = call(narrow.name, value), narrow
    return _Factor(value, stored, dtype, factor)


def _difference_type(case: Case, stored: DType, zero_point: Quantity) -> DType | None:
    """A type that holds an integer less its zero point, and that tensor cores multiply, as they do not s32."""
    if {stored.name, zero_point.dtype} <= {"s4", "u4"}:
        return S8
    # Products of f16 are summed in f32, as in benchdnn's reference. Only an s32 result could show every bit of s32.
    may_sum_in_f32 = case.dtypes[2] != "s32" and case.accumulation != "s32"
    are_bytes = all(name in ("s8", "u8", "s4", "u4") for name in case.dtypes[:2])
    return F16 if are_bytes and may_sum_in_f32 and abs(zero_point.value or 0) <= _SMALL_ZERO_POINT else None


def _product(case: Case, factors: list[_Factor]) -> tuple[Call, tuple[str, ...]]:
    """The matmul, rounding as much as fpmath permits, and the `math` modes that go with it."""
    mode, to_integers = case.fpmath
    values = [factor.value for factor in factors]
    floats = [factor.stored for factor in factors if factor.stored.is_float]
    dtypes = [factor.dtype for factor in factors]
    if mode == "strict" or not (floats or F32 in dtypes) or not (to_integers or len(floats) == 2):
        return call("matmul", *values), ()
    for half in (BF16, F16):
        if mode in (half.name, "any") and all(map(half.holds, floats)):
            rounded = (f.value if half.holds(f.dtype) else call(half.name, f.value) for f in factors)
            return call("matmul", *rounded), ()
    # Every mode allows a type that is wider than the one it names, and tf32 is wider than f16 and bf16.
    return call("matmul", *values), ("tf32",) if F32 in dtypes and promote(*dtypes) == F32 else ()


def _epilogue(draft: Draft, case: Case, product: Expr, factors: list[_Factor], dst: Frame) -> Expr:
    scales = [factor.outer_scale for factor in factors if factor.outer_scale]
    x = functools.reduce(lambda left, right: call("*", left, right), [*scales, product])
    is_float = bool(scales) or any(factor.dtype.is_float for factor in factors)
    if case.bias_dtype:
        draft.features.append(_bias_word(case))
        x = call(
            "+", x, draft.of_group(draft.tensor("bias", case.bias_dtype, (*draft.groups, *masked(dst, case.bias_mask))))
        )
        is_float |= DTYPES[case.bias_dtype].is_float
    if case.output_scale:
        x, is_float = call("*", x, _declare(draft, "output_scale", case.output_scale, dst)), True
    if not is_float and set(case.post_ops) - {Eltwise("relu")}:
        x = call("f32", x)  # post-ops work in f32, where s32 could overflow
    for op in case.post_ops:
        x = post_ops.apply(draft, op, x, dst, case.dtypes[2])
    if (scale := _of(case.scales, "dst")) and scale.computed:
        x = draft.let("unscaled", x if is_float else call("f32", x))
        x = call("*", x, call("/", Number(1), _computed_scale(draft, x, scale, dst, DTYPES[case.dtypes[2]])))
    elif scale:
        x = call("*", x, call("/", Number(1), _declare(draft, "dst_scale", scale, dst)))
    if zero_point := _of(case.zero_points, "dst"):
        x = call("+", x, _declare(draft, "dst_zp", zero_point, dst))
    return x


def _computed_scale(draft: Draft, x: Expr, scale: Quantity, dst: Frame, stored: DType) -> Name:
    """It follows from each group's largest size, and is a second output."""
    axes, dtype = table_axes(scale, dst), DTYPES[scale.dtype]
    kept = {name for axis in axes for name in axis.dims}
    over = tuple(name for dim in dst if dim for name in dim.parts if name not in kept)
    largest = Call("amax", (x,), over) if over else call("abs", x)
    if scale.computed == "mx":
        # The cast rounds up from 1.5, so this is the power of two at or below the largest.
        power = call("f8e8m0", call("*", largest, Number(0.75)))
        value = call("*", power, Number(2.0 ** -math.floor(math.log2(stored.largest))))
    else:
        ratio = call("/", largest, Number(stored.largest))
        value = call("clamp", ratio, Number(2 * dtype.roundoff), Number(dtype.largest))
    rounded = draft.let("scale", call(dtype.name, value))
    draft.features.append(str(scale.computed))
    draft.outputs.append(Output("dst_scale", dtype.name, axes, rounded))
    return rounded


def _check_accumulation(case: Case, factors: list[_Factor]) -> None:
    """`relaxed` and `any` only permit less than kgen gives."""
    used = promote(*(factor.dtype for factor in factors)).name
    if case.accumulation not in ("strict", "relaxed", "any", used):
        raise Unsupported(f"kgen accumulates these types in {used}, not {case.accumulation}")


def _check_runtime_dims(case: Case) -> None:
    """All of kgen's sizes are run-time arguments, so only what benchdnn refuses matters."""
    src, wei = case.runtime_masks
    rows, columns = 1 << (case.rank - 2), 1 << (case.rank - 1)
    batch = rows - 1
    if src & batch != wei & batch or bool(src & columns) != bool(wei & rows):
        raise Unsupported("invalid in benchdnn too: src and wei disagree on which sizes are given at run time")
    masks = (src, wei, src & (batch | rows) | wei & columns)
    for name, mask, tag, strides in zip(_TENSORS, masks, case.tags, case.strides, strict=True):
        if mask and tag == "any" and not strides:
            raise Unsupported(f"invalid in benchdnn too: {name} has run-time sizes, and neither a tag nor strides")
