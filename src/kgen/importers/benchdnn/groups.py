"""`--grouped`: how the rows, or the terms, of a matmul fall into groups."""

import itertools
import re

from kgen.errors import Error, Unsupported
from kgen.importers.benchdnn import values
from kgen.importers.benchdnn.case import Case, Grouped

_FORM = "AXIS:COUNT:SIZES, as in 0:4:32+0+32+96 or 0:64:balanced"
_PROFILE = re.compile(r"([a-z]+)(?:\.(.*))?")
_MOST_GROUPS = 1 << 16


def grouped(text: str) -> Grouped:
    """A last field only tells oneDNN how large a group may be."""
    axis, count, sizes, hint = values.fields(text, 4, _FORM)
    groups = Grouped(values.whole(axis, "the grouped axis"), values.whole(count, "the count of groups", 1))
    values.whole(hint or "0", "the largest size")
    if groups.axis > 1:
        raise Unsupported(f"invalid in benchdnn too: groups lie along M (0) or K (1), not along axis {axis}")
    if groups.count > _MOST_GROUPS:
        raise Error(f"there are more than {_MOST_GROUPS:,} groups", hint=f"write {_FORM}")
    if profile := _PROFILE.fullmatch(sizes):
        name = values.one_of(profile[1], ("balanced", "hot", "decode"), "profile")
        number = values.whole(profile[2] or "50", f"the number after {name}")
        if name == "hot" and number > 100:
            raise Error(f"a group cannot have {number}% of the rows", hint="write hot.80")
        return Grouped(groups.axis, groups.count, profile=name, hot_percent=number * (name == "hot"))
    listed = tuple(values.whole(size, "a group's size") for size in sizes.split("+"))
    if len(listed) != groups.count:
        raise Error(f"there are {groups.count} groups and {len(listed)} sizes", hint=f"write {_FORM}")
    return Grouped(groups.axis, groups.count, listed)


def ends_of(case: Case) -> tuple[int, ...]:
    """Where each group ends, once the groups are seen to fit the shapes."""
    if not (groups := case.grouped):
        if len(case.wei) != case.rank:
            raise Unsupported("MxK:GxKxN is a grouped matmul, and needs --grouped; to broadcast src, write 1xMxK")
        return ()
    if case.rank != 2 or case.wei[:-2] != ((groups.count,) if groups.axis == 0 else ()):
        wanted = f"MxK:{groups.count}xKxN" if groups.axis == 0 else "MxK:KxN"
        raise Unsupported(f"invalid in benchdnn too: these groups need the shapes {wanted}, or else --grouped= first")
    if sum(sizes := _sizes(groups, total := case.src[groups.axis])) != total:
        raise Unsupported(f"invalid in benchdnn too: the groups have {sum(sizes)} in all, and the axis has {total}")
    return tuple(itertools.accumulate(sizes))


def _sizes(groups: Grouped, total: int) -> tuple[int, ...]:
    """benchdnn draws a profile's sizes. These are of the same kind, and the same each time."""
    if groups.profile == "hot" and groups.count > 1:
        hot = total * groups.hot_percent // 100
        return (hot, *_even(total - hot, groups.count - 1))
    if groups.profile == "decode":
        return _even(min(total, groups.count), groups.count)
    return groups.sizes or _even(total, groups.count)


def _even(total: int, count: int) -> tuple[int, ...]:
    return tuple(total * (at + 1) // count - total * at // count for at in range(count))
