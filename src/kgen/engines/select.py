"""Asks every engine for candidates, ranks them by estimated time, and lowers one."""

import warnings
from collections import Counter
from dataclasses import dataclass

from kgen.engines.draft import Draft
from kgen.engines.pins import describe, fits
from kgen.engines.schedule import COMMON_KNOBS, Candidate, Engine, Knobs, Rejection, Request, format_knobs
from kgen.engines.shapes import shape_of
from kgen.engines.tuning import StaleTuningWarning, look_up
from kgen.errors import Unsupported
from kgen.model.program import Program
from kgen.plan import Choice, plan_values
from kgen.symbolic import Values
from kgen.tables.targets import Target


@dataclass(frozen=True)
class Survey:
    request: Request
    candidates: list[tuple[str, Candidate]]  # by engine, the fastest first
    rejections: list[tuple[str, Rejection]]

    def schedule(self, engine: str, candidate: Candidate) -> str:
        """As a `schedule` line would say it."""
        common = {name: value for name, value in self.request.pins.items() if name in COMMON_KNOBS}
        return format_knobs({"engine": engine, **candidate.knobs, **common})

    def lower(self, engine: str, candidate: Candidate) -> Choice:
        draft = Draft(self.request.target, self.request.values, wide="offsets" in self.request.pins)
        candidate.lower(draft)
        return Choice(*draft.finish(engine), self.schedule(engine, candidate), candidate.estimate_us)

    def best(self) -> Choice:
        if self.candidates:
            return self.lower(*self.candidates[0])
        reasons: dict[str, Counter[str]] = {}
        for engine, rejection in self.rejections:
            reasons.setdefault(engine, Counter())[rejection.reason] += 1
        engines: dict[str, list[str]] = {}
        for engine, counts in reasons.items():
            engines.setdefault(counts.most_common(1)[0][0], []).append(engine)
        why = "; ".join(f"{', '.join(names)}: {reason}" for reason, names in engines.items())
        what = f"schedule {format_knobs(self.request.pins)} is refused" if self.request.pins else "no schedule fits"
        raise Unsupported(
            f"{what} on {self.request.target.name} ({why or 'that engine is for another kind of kernel'})"
        )


def survey(program: Program, sizes: Values, target: Target, pins: Knobs, addresses: Values | None = None) -> Survey:
    """Everything that could compute a problem. Tensors are taken to be aligned unless `addresses` says otherwise."""
    shape = shape_of(program)
    form = shape.normalise(program, sizes)
    request = Request(target, plan_values(sizes, target.sm_count, addresses or dict.fromkeys(program.tensors, 0)), pins)
    candidates, rejections = [], []
    for engine in shape.engines:
        if pins.get("engine", engine.name) != engine.name:
            continue
        for answer in _misfits(engine, pins) or engine.propose(form, request):
            if isinstance(answer, Candidate):
                candidates.append((engine.name, answer))
            else:
                rejections.append((engine.name, answer))
    return Survey(request, sorted(candidates, key=lambda pair: pair[1].estimate_us), rejections)


def signature(program: Program, sizes: Values) -> str:
    """The problem with its names forgotten, as a tuning table keys it."""
    shape = shape_of(program)
    return shape.signature(shape.normalise(program, sizes), sizes)


def choose(
    program: Program, sizes: Values, target: Target, pins: Knobs, addresses: Values | None = None, tuned: bool = True
) -> Choice:
    """The schedule that the pins ask for; with none, a tuning table's; with none there, the cost model's."""
    # Tables are measured on aligned tensors.
    aligned = not any(address % 16 for address in (addresses or {}).values())
    if tuned and aligned and not pins and (entry := look_up(program, target, signature(program, sizes))):
        try:
            return survey(program, sizes, target, entry.knobs, addresses).best()
        except Unsupported as refusal:
            message = f"{entry.at}: this entry no longer applies, and is passed over: {refusal}"
            warnings.warn(message, StaleTuningWarning, stacklevel=1)
    return survey(program, sizes, target, pins, addresses).best()


def _misfits(engine: Engine, pins: Knobs) -> list[Rejection]:
    return [
        Rejection({}, f"its {name} is {describe(engine.knobs[name])}" if name in engine.knobs else f"it has no {name}")
        for name, value in pins.items()
        if name not in ("engine", *COMMON_KNOBS) and not (name in engine.knobs and fits(value, engine.knobs[name]))
    ]
