"""How a call finds its instance among those that were planned. `templates/export/dispatch.c` spells it in C."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from kgen.plan import Choice
from kgen.symbolic import Values


class Tier(IntEnum):
    """A call goes to the first tier that has an instance to accept it."""

    LISTED = 0  # for the listed sizes, and those around them
    IRREGULAR = 1  # for odd or long extents, and unaligned tensors
    GENERAL = 2


@dataclass(frozen=True, eq=False)
class Variant:
    """Within a tier, a call goes to the variant whose sizes are nearest to its own."""

    choice: Choice
    tier: Tier
    sizes: Values


def ranked(variants: Iterable[Variant], sizes: Values, names: Sequence[str]) -> list[Variant]:
    """In the order in which a call with these sizes tries them."""

    def rank(variant: Variant) -> tuple[Tier, float]:
        own = variant.sizes
        return variant.tier, sum([abs(sizes[name] - own[name]) / (sizes[name] + own[name] + 1) for name in names])

    return sorted(variants, key=rank)
