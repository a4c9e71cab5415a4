"""The transform that works an operand out in registers, from elements of 4 or 8 bits and factors of their runs."""

from dataclasses import dataclass, replace

from kgen.emit.params import Params
from kgen.engines.contraction.wgmma.decoding import Decoder, Expression, decoder
from kgen.engines.contraction.wgmma.factors import INSTRUCTION_K, constancy, fetch_of, longest_run
from kgen.engines.contraction.wgmma.raw import RawFeed, raw_feed
from kgen.engines.draft import Draft
from kgen.engines.schedule import Request
from kgen.normal.contraction import Contraction, Operand
from kgen.normal.loops import Access, extent_of
from kgen.symbolic import ZERO
from kgen.tables.dtypes import BOOL, DType

_FRAGMENT_REGISTERS = 4
_SETS = 2  # of fragments: one is written while wgmma reads the other


@dataclass(frozen=True)
class _Half:
    """An operand, or its twin."""

    feed: RawFeed
    expression: Expression
    factors: Operand


@dataclass(frozen=True)
class WideningCode:
    feed: RawFeed
    decoders: list[Decoder]
    odd_at: int  # the bit at which they get the second code of a pair
    run: int  # of k, over which the factors are constant
    batch: int  # the wgmmas along k that are issued together
    end: str | None  # of k, if a step may pass it


@dataclass(frozen=True)
class Widening:
    form: Contraction
    halves: tuple[_Half, ...]
    run: int

    @property
    def feed(self) -> RawFeed:
        return self.halves[0].feed

    def _batch(self, blocks: int, block_k: int) -> int:
        return min(4 if blocks * len(self.halves) == 1 else 2, block_k // INSTRUCTION_K // _SETS)

    def factor_loads(self, block_k: int) -> int:
        """For one row in one step."""
        return sum(len(half.factors.loads) for half in self.halves) * max(1, block_k // self.run)

    def registers(self, blocks: int, block_k: int) -> int:
        """A thread's. It has two rows of each block, and their factors for this step and the next."""
        fragments = _SETS * self._batch(blocks, block_k) * _FRAGMENT_REGISTERS * len(self.halves)
        return blocks * (fragments + 4 * self.factor_loads(block_k))

    def instructions(self, block_k: int) -> float:
        """For each row of a step, in all four threads that hold it."""
        return block_k * sum(half.expression.instructions for half in self.halves) + 16 * self.factor_loads(block_k)

    def lower(self, draft: Draft, params: Params, blocks: int, block_k: int, parts: int) -> WideningCode:
        run, k = min(self.run, block_k), extent_of(self.form.k)
        is_whole = draft.assume([k.multiple_of(block_k * parts)])
        # A run that passes the end of k is left out whole, so none may straddle it.
        while not is_whole and run > INSTRUCTION_K and not draft.assume([k.multiple_of(run)]):
            run //= 2
        draft.require([k.multiple_of(run)])
        pairs_are_bytes = self.feed.bits == 4 and self.feed.along != "rows"
        odd_at = 20 if pairs_are_bytes and all(half.expression.takes_high_nibbles for half in self.halves) else 16
        decoders = self.decoders(draft, params, ("a", "m"), run, block_k // run, odd_at)
        end = None if is_whole else params.count("k", k)
        return WideningCode(self.feed, decoders, odd_at, run, self._batch(blocks, block_k), end)

    def decoders(
        self, draft: Draft, params: Params, names: tuple[str, str], run: int, runs: int, odd_at: int
    ) -> list[Decoder]:
        """`names` are what the kernel calls the operand and its rows. It reads the factors of so many runs at once."""
        groups, found = {"batch": self.form.batch, names[1]: self.form.m, "k": self.form.k}, []
        for name, half in zip((names[0], "twin"), self.halves, strict=False):
            fetch = fetch_of(draft, params, name, half.factors.loads, groups, run, runs)
            found.append(decoder(half.expression, fetch, params, odd_at))
        return found


def _is_book(access: Access) -> bool:
    """Whether it picks from one list for the whole product, as NF4's codes do."""
    is_list = access.base is not None and not access.base.coefficients and access.base.constant == ZERO
    return is_list and len(access.lookups) == 1 and not access.dtype.is_packed


def widening_of(form: Contraction, to: DType, request: Request) -> Widening | None:
    """Of a, if all that changes within a run of 16 along k is one narrow tensor that TMA can walk."""
    halves = []
    for operand in form.a.halves:
        still = {node: x for node, x in operand.loads.items() if request.holds(constancy([x], form.k, INSTRUCTION_K))}
        moving = {node: x for node, x in operand.loads.items() if node not in still}
        books = {node: x for node, x in moving.items() if _is_book(x)}
        codes = {node: x for node, x in moving.items() if node not in books}
        codes |= {node: x for book in books.values() for node, x in book.lookups[0].leaves.items()}
        if len(codes) != 1:
            return None
        ((raw, access),) = codes.items()
        if not access.is_affine or access.dtype.bits > 8 or access.dtype == BOOL:
            return None
        if not (feed := raw_feed(access, (form.batch, form.m, form.k), request.holds, request.values)):
            return None
        halves.append(_Half(feed, Expression(operand.value, raw, to, books), replace(operand, loads=still)))
    are_alike = len({(half.feed.along, half.feed.bits, half.feed.shuffle) for half in halves}) == 1
    if form.b.twin or not are_alike or not request.holds([extent_of(form.k).multiple_of(INSTRUCTION_K)]):
        return None
    factors = (access for half in halves for access in half.factors.loads.values())
    return Widening(form, tuple(halves), longest_run(request.holds, factors, form.k))
