"""What lowering either kernel has in common: the launches before and after it, and the text that it includes."""

from __future__ import annotations

from dataclasses import dataclass

from kgen.engines.attention.ranges import Survey, launch_surveys, range_code
from kgen.engines.attention.softmax import EpilogueCode, SoftmaxCode, epilogue_code, softmax_code
from kgen.engines.attention.split import Partials, launch_merge, partials_of
from kgen.engines.attention.writing import Writer
from kgen.engines.draft import Draft
from kgen.model.graph import Node
from kgen.normal.attention import Attention


@dataclass(frozen=True, kw_only=True)
class AttentionCode:
    """What `walk.j2`, `softmax.j2` and `epilogue.j2` spell out."""

    extents: dict[str, str]
    parts: int
    partials: dict[str, str]
    ranges: list[str]
    softmax: SoftmaxCode
    epilogue: EpilogueCode


@dataclass(frozen=True)
class Shared:
    writer: Writer[Attention]  # of the main kernel
    surveys: dict[Node, Survey]
    parts: int
    partials: Partials | None

    @staticmethod
    def begin(draft: Draft, form: Attention, tile: tuple[int, int], parts: int) -> Shared:
        surveys = launch_surveys(draft, form, tile)
        partials = partials_of(draft, form, parts) if parts > 1 else None
        scratch = [*(x.table for x in surveys.values()), *((partials.sums, partials.weights) if partials else ())]
        return Shared(Writer(draft, draft.params([*form.accesses, *scratch]), form), surveys, parts, partials)

    def code(self, width: int = 1, stores: bool = True) -> AttentionCode:
        """The epilogue finishes `width` outputs at a time, and either `stores` them or returns them."""
        return AttentionCode(
            extents={name: self.writer.extent(name) for name in "mnde"},
            parts=self.parts,
            partials=self.partials.addresses(self.writer, writable=True) if self.partials else {},
            ranges=range_code(self.writer, self.surveys),
            softmax=softmax_code(self.writer),
            epilogue=epilogue_code(self.writer, width, stores),
        )

    def end(self) -> None:
        if self.partials:
            launch_merge(self.writer.draft, self.writer.form, self.partials, self.parts)
