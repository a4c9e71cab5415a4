"""The sink of a gated product. A thread holds the same elements of both products, so it joins them in its registers."""

from dataclasses import dataclass, replace
from typing import ClassVar

from kgen.emit.params import Params
from kgen.engines.contraction.epilogue import Destination
from kgen.engines.contraction.facts import Facts
from kgen.engines.draft import Draft
from kgen.engines.pipeline.sinks import SinkCode, Store
from kgen.normal.contraction import Contraction


class _Code(SinkCode):
    template = "contraction/wgmma/pair.j2"


@dataclass(frozen=True)
class PairTaker:
    label: ClassVar[str] = "gated"
    form: Contraction

    def refusal(self, facts: Facts, block_n: int, swapped: bool) -> str | None:
        return None

    def leaves(self, destination: Destination) -> Destination:
        (second,) = (node for sink in self.form.epilogue.sinks for node in sink.sums)
        return replace(destination, handed={**destination.handed, second: "twin"})

    def lower(self, draft: Draft, params: Params, store: Store, block_n: int) -> SinkCode:
        return _Code()
