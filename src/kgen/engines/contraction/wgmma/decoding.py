"""Writes an operand's expression for two neighbours along k at a time, from their codes to a register of wgmma's.

The codes come in the low bits of the halves of a word, among other bits. As much as gives the same result is done on
both at once, in 16-bit arithmetic; the rest is done on each, as the kernel has it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from kgen.emit.expression import scalar_code
from kgen.emit.params import Params
from kgen.engines.contraction.wgmma.factors import Fetch
from kgen.model import build
from kgen.model.graph import Apply, Cast, Node, uncast, walk
from kgen.normal.loops import Access
from kgen.normal.precision import holders
from kgen.tables.dtypes import BF16, F4E2M1, F8E4M3, F8E5M2, F16, F32, S4, S8, U4, U8, DType

_PAIRED = {"+": "add", "-": "subtract", "*": "multiply"}
_PAIRED_CODES = (S4, U4, S8, U8, F4E2M1, F8E4M3, F8E5M2)  # `library/widening.cuh` has the floats
_SCALAR_INSTRUCTIONS = 1.5  # for each step of an expression, with its conversions
_BOOK_STEPS = 2  # an address and a load


class Expression:
    """An operand's `value` in the type `to`, as a function of its `raw` load and the `books` that it picks from."""

    def __init__(self, value: Node, raw: Node, to: DType, books: Mapping[Node, Access]) -> None:
        self.value, self.raw, self.to, self.books = build.cast(value, to), raw, to, books
        self.varying = {raw, *books}
        for node in walk([self.value]):
            if not self.varying.isdisjoint(node.args):
                self.varying.add(node)
        self.is_paired = self.value in self._paired(to)
        self.half = to if self.is_paired else F16  # in which the pairs are worked out
        self.paired = self._paired(self.half)

    def _paired(self, half: DType) -> set[Node]:
        """The varying values that 16-bit arithmetic gives exactly."""
        found: set[Node] = {self.raw} if self.raw.dtype in _PAIRED_CODES else set()

        def has_operands(node: Node) -> bool:
            is_known = (arg in found if arg in self.varying else half in holders(arg) for arg in node.args)
            return isinstance(node, Apply) and node.function.name in _PAIRED and all(is_known)

        for node in (node for node in walk([self.value]) if node in self.varying):
            if isinstance(node, Cast):
                source = node.args[0]
                keeps = source in found and (node.dtype.holds(source.dtype) or node.dtype.holds(half))
                # f32 has over twice the bits, so rounding to it first changes nothing.
                if keeps or (node.dtype == half and source.dtype == F32 and has_operands(source)):
                    found.add(node)
            elif has_operands(node) and half in holders(node):
                found.add(node)
        return found

    @property
    def takes_high_nibbles(self) -> bool:
        """Whether a code may lie four bits up in its half: only f16 has room for that under one exponent."""
        return self.is_paired and self.to == F16 and not self.raw.dtype.is_float

    @property
    def instructions(self) -> float:
        """About how many it takes for each element."""
        steps = [node for node in self.varying if isinstance(node, Apply)]
        alone = sum(node not in self.paired for node in steps) * (not self.is_paired) + _BOOK_STEPS * len(self.books)
        return 1.5 + self.raw.dtype.is_float + len(steps) / 2 + (not self.is_paired) + _SCALAR_INSTRUCTIONS * alone


@dataclass(frozen=True)
class Decoder:
    """What `contraction/wgmma/decoder.j2` spells out for one operand."""

    fetch: Fetch
    members: list[str]  # of what is worked out once for a run
    preparation: list[str]
    lines: list[str]


def decoder(expression: Expression, fetch: Fetch, params: Params, odd_at: int) -> Decoder:
    """`odd_at` is the bit at which the second code starts."""
    writer = _Writer(expression, odd_at)
    # Past the end of k, the codes are zeros. Sums and products of zeros are finite; other functions may not be.
    kept: dict[Node, str]
    if expression.is_paired:
        lines, kept = [f"return {writer.pair(expression.value)};"], {}
    else:
        lines, kept = writer.each(params)
    wanted = [*kept, *(x for halves in writer.constants for x in _sources(halves, expression.half))]
    preparation, texts = scalar_code(wanted, fetch.leaves, params)
    text = dict(zip(wanted, texts, strict=True))
    values = [text[node] for node in kept]
    for halves in writer.constants:
        parts = [text[node] for node in _sources(halves, expression.half)]
        packed = f"pack_{expression.half}({', '.join(parts)})" if parts[1:] else f"u32({parts[0]}) * 0x10001"
        values.append(f"op_select(exists, {packed}, 0u)")
    members = [f"{node.dtype} {name};" for node, name in kept.items()] + [
        f"u32 {x};" for x in writer.constants.values()
    ]
    preparation.append(f"return {{{', '.join(['exists', *values])}}};")
    return Decoder(fetch, members, preparation, writer.lines + lines)


def _sources(halves: tuple[Node, Node], half: DType) -> list[Node]:
    """What a constant pair is made of: one value of its own type, or else two f32."""
    stored = uncast(halves[0])
    return [stored] if halves[0] is halves[1] and stored.dtype == half else [build.cast(x, F32) for x in halves]


class _Writer:
    def __init__(self, expression: Expression, odd_at: int) -> None:
        self._of, self.odd_at = expression, odd_at
        self.lines: list[str] = []
        self.constants: dict[tuple[Node, Node], str] = {}
        self._names: dict[Node, str] = {}

    def _constant(self, even: Node, odd: Node) -> str:
        return "run." + self.constants.setdefault((even, odd), f"pair{len(self.constants)}")

    def pair(self, node: Node) -> str:
        if node not in self._of.varying:
            return self._constant(node, node)
        if isinstance(node, Cast):
            return self.pair(node.args[0])
        if node not in self._names:
            text = self._difference(node) or self._operation(node)
            self._names[node] = f"pair{len(self._names)}"
            self.lines.append(f"const u32 {self._names[node]} = {text};")
        return self._names[node]

    def _operation(self, node: Node) -> str:
        if isinstance(node, Apply):
            return f"{_PAIRED[node.function.name]}_{self._of.half}x2({', '.join(map(self.pair, node.args))})"
        return f"{self._of.half}x2_of_{node.dtype}(codes)"

    def _difference(self, node: Node) -> str | None:
        """An integer's bits go under an exponent that makes their last count 1. One subtraction takes away that
        offset, and with it any zero point that is small enough.
        """
        raw, half = self._of.raw, self._of.half
        subtracts = isinstance(node, Apply) and node.function.name == "-" and node.args[1] not in self._of.varying
        if raw.dtype.is_float or not (node is raw or (subtracts and uncast(node.args[0]) is raw)):
            return None
        text, offsets = _offset_codes(raw.dtype, half, self.odd_at)
        if node is raw and not any(offsets):
            return text
        even, odd = (build.constant(offset, F32) for offset in offsets)
        if node is not raw:
            even, odd = (build.apply("+", build.cast(node.args[1], F32), offset) for offset in (even, odd))
        if not all(half in holders(x) for x in (even, odd)):
            return None
        return f"subtract_{half}x2({text}, {self._constant(even, odd)})"

    def each(self, params: Params) -> tuple[list[str], dict[Node, str]]:
        """The statements that finish each element alone, and the names of the constants that they need."""
        of = self._of
        rounded = isinstance(of.value, Cast) and of.value.args[0].dtype == F32
        result = of.value.args[0] if rounded else build.cast(of.value, F32)
        leaves: dict[Node, str] = {}
        kept: dict[Node, str] = {}
        varying, lines = {*of.varying, result}, []
        code = f"{f'low_nibble<{of.raw.dtype}>' if of.raw.dtype.is_packed else of.raw.dtype.name}(codes >> at & 0xFF)"
        for node in walk([result], stop=lambda x: x not in varying or (x in of.paired and x.dtype == F32)):
            if node not in varying:
                kept[node] = f"x{len(kept)}"
                leaves[node] = f"run.{kept[node]}"
            elif node in of.paired and node.dtype == F32:
                leaves[node] = f"from_{of.half}({of.half}({self.pair(node)} >> at & 0xFFFF))"
            elif node is of.raw:
                leaves[node] = code
            elif node in of.books:
                leaves[node] = f"entry{len(leaves)}"
                lines += _entry(leaves[node], of.books[node], {of.raw: code}, params)
        steps, (value,) = scalar_code([result], leaves, params)
        body = [f"  {line}" for line in (*lines, *steps, f"return {value};")]
        ending = f"return op_select(run.exists, pack_{of.to}(one(0), one(16)), 0u);"
        return ["const auto one = [&](int at) {", *body, "};", ending], kept


def _entry(name: str, book: Access, code: Mapping[Node, str], params: Params) -> list[str]:
    """The statements that read a codebook. It is so small that it stays in L1."""
    (lookup,) = book.lookups
    steps, (at,) = scalar_code([lookup.position], code, params, prefix=f"{name}_part")
    limit, pitch = params.offset("book_limit", lookup.limit), params.offset("book_pitch", lookup.stride)
    address = f"{params.pointer('book', book)} + u32({name}_at){'' if pitch == '1' else f' * {pitch}'}"
    found = f"load_if(is_inside({name}_at, {limit}), {address}, Vec<{book.dtype}, 1>{{}})"
    return [*steps, f"const {lookup.position.dtype} {name}_at = {at};", f"const {book.dtype} {name} = {found}[0];"]


def _offset_codes(dtype: DType, half: DType, odd_at: int) -> tuple[str, tuple[int, int]]:
    """The C++ of a pair of integers, each with an offset added; and the offsets."""
    if dtype.bits == 8 and half == BF16:  # a byte does not fit under one exponent
        return (f"bf16x2_of_s8(codes{'' if dtype == S8 else ' ^ 0x800080'})", (0, 0) if dtype == S8 else (-128, -128))
    sign, mask, flips, offsets = -int(dtype.lowest), 0, 0, []
    for start, up in ((0, 0), (16, odd_at - 16)):
        exponent = half.mantissa_bits - up
        mask |= (1 << dtype.bits) - 1 << start + up
        flips |= (exponent + half.exponent_bias << half.mantissa_bits | sign << up) << start
        offsets.append((1 << exponent) + sign)
    return f"mask_and_flip(codes, {mask:#010x}, {flips:#010x})", (offsets[0], offsets[1])
