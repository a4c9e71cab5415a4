"""Parses scales, zero points, post-ops and the other `--attr-` values."""

import re
import warnings

from kgen.errors import Error, Unsupported
from kgen.importers.benchdnn import values
from kgen.importers.benchdnn.case import Binary, Eltwise, Extra, Mask, PostOp, Quantity, Sum
from kgen.importers.benchdnn.layouts import POST_OP_POLICIES, QUANTITY_POLICIES, check_tag
from kgen.importers.benchdnn.post_ops import BINARY, ELTWISE
from kgen.tables.dtypes import DTYPES, S32

MAX_POST_OPS = 32  # as in oneDNN
_ARGUMENTS = {"src": "src", "src0": "src", "wei": "wei", "dst": "dst"}
_SPELLINGS = {"srelu": "soft_relu", "clip_v2": "clip", "brelu": "bounded_relu"}
_DECORATION = re.compile(r"^(eltwise|binary)_|(_use_dst_for_bwd|_dst)$")


def scales(text: str) -> tuple[Quantity, ...]:
    quantities = _quantities(text, "f32")
    if any((quantity.value or 0) < 0 for quantity in quantities):
        raise Error("a scale cannot be negative", hint="use the post-op linear:-1 to change the sign")
    return quantities


def zero_points(text: str) -> tuple[Quantity, ...]:
    quantities = _quantities(text, "s32")
    if any((quantity.value or 0) % 1 for quantity in quantities):
        raise Error("a zero point is a whole number", hint="write src:common:3")
    return quantities


def output_scale(text: str) -> Quantity:
    return _quantity(f"dst:{text}", "f32")


def _quantities(text: str, dtype: str) -> tuple[Quantity, ...]:
    """As in benchdnn, a later entry for an argument replaces an earlier one."""
    entries = {quantity.argument: quantity for quantity in (_quantity(entry, dtype) for entry in text.split("+"))}
    return tuple(entries[argument] for argument in ("src", "wei", "dst") if argument in entries)


def _quantity(text: str, default_dtype: str) -> Quantity:
    form = "ARG:POLICY[:VALUE][:DT[:G0xG1]], as in src:common:0.5 or wei:per_ocic:f16:32x1"
    argument, policy, *rest = values.fields(text, 5, form)
    argument = _ARGUMENTS[values.one_of(argument, _ARGUMENTS, "argument")]
    computed = policy if policy in ("mx", "dynamic_fp") else None
    if computed and (argument, default_dtype) != ("dst", "f32"):
        raise Unsupported(f"invalid in benchdnn too: only the scales of dst can be computed ({policy})")
    mask = "per_tensor" if computed else _mask(policy, QUANTITY_POLICIES)
    number, value = rest[0].removesuffix("*"), None  # the star once meant "given at run time"
    if values.is_real(number) or rest[0] == "*":
        value, rest = values.real(number, "a value") if number else None, [*rest[1:], ""]
    if rest[2]:
        raise Error(f"{text!r} has too many fields", hint=f"write {form}")
    groups = values.shape(rest[1], "a group's size", 1)
    if len(groups) not in (0, 2):
        raise Error(f"groups cannot be {rest[1]!r}", hint="they cover the last two axes, as in 32x1")
    dtype = values.dtype(rest[0]) if rest[0] else default_dtype
    if computed and not (groups and DTYPES[dtype].is_float):
        raise Unsupported(f"block scaling needs a float type and groups, as in dst:{policy}:e8m0:1x32")
    return Quantity(argument, mask, dtype, value if mask == 0 else None, groups, computed)


def _mask(text: str, policies: tuple[str, ...]) -> Mask:
    if text[:1].isdigit():
        return values.whole(text, "a mask")
    policy = values.one_of(text, ("common", "host_scalar", *policies), "policy")
    return policy if policy in policies else 0


def post_ops(text: str) -> tuple[PostOp, ...]:
    """`text` keeps its letter case, since capitals in a tag mean blocking."""
    if text.count("+") >= MAX_POST_OPS:
        raise Error(f"there are more than {MAX_POST_OPS} post-ops", hint="oneDNN has the same limit")
    return tuple(map(_post_op, text.split("+")))


def _post_op(text: str) -> PostOp:
    written, _, rest = text.partition(":")
    name = _DECORATION.sub("", written.lower())
    if name.endswith("_inplace"):
        raise Unsupported(f"kgen has no in-place binary post-ops ({name})")
    name = values.one_of(_SPELLINGS.get(name, name), ("sum", "select", *ELTWISE, *BINARY), "post-op")
    if name == "sum":
        scale, zero_point, dtype = values.fields(rest.lower(), 3, "sum:SCALE:ZP:DT")
        return Sum(
            values.real(scale or "1", "the scale"),
            values.whole(zero_point or "0", "the zero point", int(S32.lowest)),
            None if dtype in ("", "undef") else values.dtype(dtype),
        )
    if name in ELTWISE:
        return _eltwise(name, rest.lower())
    if name == "prelu":
        return Binary(name, _extra("f32", values.fields(rest, 1, "prelu:MASK")[0], "axb"))
    if name == "select":
        operand, condition = values.fields(rest, 2, "select:DT.MASK.TAG:MASK.TAG")
        mask, tag = values.fields(condition, 2, "MASK.TAG", ".")
        return Binary(
            name,
            _extra(*values.fields(operand, 4, "DT.MASK.TAG.STRIDES", ".")),
            _extra("s8", mask or "per_tensor", tag),
        )
    return Binary(name, _extra(*values.fields(rest, 4, f"{name}:DT:MASK:TAG:STRIDES")))


def _eltwise(name: str, text: str) -> Eltwise:
    alpha, beta, scale = values.fields(text, 3, f"{name}:ALPHA:BETA")
    op = Eltwise(name, values.real(alpha or "0", "alpha"), values.real(beta or "0", "beta"))
    if name == "clip" and op.beta < op.alpha:
        raise Unsupported(f"invalid in benchdnn too: clip's upper bound {op.beta} is below its lower, {op.alpha}")
    if values.real(scale or "1", "the scale") != 1:
        warnings.warn(
            f"{name}:{text}: the scale {scale} has no effect since oneDNN 3.0; to apply it, append +linear:{scale}",
            stacklevel=1,
        )
    return op


def _extra(dtype: str, mask: str, tag: str, strides: str = "") -> Extra:
    if not dtype:
        raise Error("a binary post-op needs its operand's type", hint="write add:f32, or add:f32:per_oc")
    return Extra(
        values.dtype(dtype.lower()),
        _mask(mask.lower() or "0", POST_OP_POLICIES),
        check_tag(tag or "any"),
        values.shape(strides.lower(), "a stride"),
    )


def fpmath(text: str) -> tuple[str, bool]:
    mode, to_integers = values.fields(text, 2, "MODE[:true]")
    values.one_of(mode, ("strict", "tf32", "bf16", "f16", "any"), "fpmath mode")
    return mode, values.one_of(to_integers or "false", ("true", "false", "1", "0"), "truth value") in ("true", "1")


def accumulation(text: str) -> str:
    return values.one_of(text, ("strict", "relaxed", "any", "f32", "s32", "f16"), "accumulation mode")


def rounding(text: str) -> None:
    for entry in text.split("+"):
        mode = values.fields(entry, 3, "ARG:MODE")[1]
        if values.one_of(mode, ("environment", "stochastic"), "rounding mode") == "stochastic":
            raise Unsupported("kgen has no stochastic rounding")


def encoding(text: str) -> None:
    if set(text.split(":")) - {"", "dense", "undef"}:
        raise Unsupported(f"kgen has no sparsity ({text})")
