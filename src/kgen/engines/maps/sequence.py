"""Schedules a kernel of several nests: the knobs are those of the largest, and the others get their fastest."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from kgen.engines.draft import Draft
from kgen.engines.schedule import Candidate, Rejection, Request
from kgen.errors import Unsupported
from kgen.normal.nest import Nest
from kgen.normal.passes import Passes
from kgen.plan import Tiling, misalignment

Answers = Iterator[Candidate | Rejection]
Propose = Callable[[Nest, Request], Answers]


def fastest(answers: Answers) -> Candidate:
    listed = list(answers)
    if candidates := [answer for answer in listed if isinstance(answer, Candidate)]:
        return min(candidates, key=lambda candidate: candidate.estimate_us)
    raise Unsupported(f"no schedule fits ({'; '.join({x.reason: 0 for x in listed if isinstance(x, Rejection)})})")


def with_temporaries(request: Request, form: Passes) -> Request:
    return replace(request, values={**request.values, **{misalignment(name).name: 0 for name in form.temporaries}})


def in_turn(form: Passes, request: Request, main: Propose, others: Propose) -> Answers:
    request = with_temporaries(request, form)
    chief = max(form.nests, key=lambda nest: (bool(nest.levels), nest.volume(request.values)))
    rest = {nest: fastest(others(nest, replace(request, pins={}))) for nest in form.nests if nest is not chief}
    rest_us = sum(candidate.estimate_us for candidate in rest.values())
    for answer in main(chief, request):
        if isinstance(answer, Rejection):
            yield answer
            continue

        def lower(draft: Draft, answer: Candidate = answer) -> None:
            draft.require(form.conditions)
            for name, size_bytes in form.temporaries.items():
                draft.temporary(name, size_bytes)
            for nest in form.nests:
                rest.get(nest, answer).lower(draft)

        terms = {**answer.terms, "other_passes": rest_us} if rest else answer.terms
        yield replace(answer, estimate_us=answer.estimate_us + rest_us, lower=lower, terms=terms)


def announce(draft: Draft, label: str, *tilings: Tiling) -> None:
    """The first nest names the instance, and the first to cut up a dimension gives its edges."""
    draft.label = draft.label or label
    taken = {dim for tiling in draft.tilings for dim in tiling.dims}
    draft.tilings += [tiling for tiling in tilings if tiling.dims and not taken & set(tiling.dims)]
