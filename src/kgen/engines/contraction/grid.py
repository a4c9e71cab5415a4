"""The order of tiles: n fastest, then m, the batch and the parts of a split."""

from dataclasses import dataclass

from kgen.emit.params import Params
from kgen.engines.contraction.groups import GroupOrder, group_order
from kgen.engines.draft import Draft
from kgen.normal.contraction import Contraction
from kgen.normal.loops import extent_of
from kgen.symbolic import ONE, Int, ceil_div, lift, product


@dataclass(frozen=True)
class Grid:
    """What `contraction/grid.j2` spells out."""

    block_m: int
    block_n: int
    tiles: Int
    lines: list[str]  # these fill `tile` from `index`
    order: GroupOrder | None = None  # or else this finds it, once the kernel before has ended


def power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()


def grouped_grid(draft: Draft, params: Params, form: Contraction, block_m: int, block_n: int, parts: int = 1) -> Grid:
    order = group_order(draft, params, form, (block_m, block_n), parts=parts)
    return Grid(block_m, block_n, order.most_jobs, [], order)


def grid_of(params: Params, form: Contraction, block_m: int, block_n: int, parts: int = 1) -> Grid:
    axes = [
        ("n", "tiles_n", ceil_div(extent_of(form.n), block_n), " * BN"),
        ("m", "tiles_m", ceil_div(extent_of(form.m), block_m), " * BM"),
        ("batch", "batch", extent_of(form.batch), ""),
        ("part", "parts", lift(parts), ""),
    ]
    axes = [axis for axis in axes if axis[2] != ONE]
    lines, rest = [], "index"
    for member, name, count, scale in axes[:-1]:
        lines.append(f"const int above_{member} = {params.quotient(rest, name, count)};")
        lines.append(f"tile.{member} = ({rest} - above_{member} * {params.count(name, count)}){scale};")
        rest = f"above_{member}"
    lines += [f"tile.{member} = {rest}{scale};" for member, _, _, scale in axes[-1:]]
    return Grid(block_m, block_n, product(count for _, _, count, _ in axes), lines)
