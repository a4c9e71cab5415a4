"""What the engines of one loop nest share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from kgen.engines.draft import Draft
from kgen.engines.schedule import Answers, Candidate, Request
from kgen.normal.nest import Nest
from kgen.normal.sweeps import Sweep
from kgen.plan import Tiling


def proposals(propose: Callable[[Nest, Request], Answers], form: Sweep, request: Request) -> Answers:
    def lower(answer: Candidate, draft: Draft) -> None:
        draft.require(form.conditions)
        answer.lower(draft)

    for answer in propose(form.nest, request):
        yield replace(answer, lower=partial(lower, answer)) if isinstance(answer, Candidate) else answer


def announce(draft: Draft, label: str, *tilings: Tiling) -> None:
    """The first nest names the instance, and the first to cut up a dimension gives its edges."""
    draft.label = draft.label or label
    taken = {dim for tiling in draft.tilings for dim in tiling.dims}
    draft.tilings += [tiling for tiling in tilings if tiling.dims and not taken & set(tiling.dims)]
