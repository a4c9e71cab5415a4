"""Asks every engine for candidates, ranks them by estimated time, and lowers one."""

from collections import Counter
from dataclasses import dataclass

from kgen.engines.draft import Draft
from kgen.engines.pins import describe, fits
from kgen.engines.schedule import COMMON_KNOBS, Candidate, Engine, Knobs, Rejection, Request, format_knobs
from kgen.engines.shapes import SHAPES
from kgen.errors import Unsupported
from kgen.plan import Part, Region, plan_values
from kgen.symbolic import Values
from kgen.tables.targets import Target


@dataclass(frozen=True)
class Survey:
    region: Region
    request: Request
    candidates: list[tuple[str, Candidate]]  # by engine, the fastest first
    rejections: list[tuple[str, Rejection]]

    def schedule(self, engine: str, candidate: Candidate) -> str:
        """As a `schedule` line would say it."""
        common = {name: value for name, value in self.request.pins.items() if name in COMMON_KNOBS}
        return format_knobs({"engine": engine, **candidate.knobs, **common})

    def lower(self, engine: str, candidate: Candidate) -> Part:
        draft = Draft(self.request.target, self.request.values, wide="offsets" in self.request.pins)
        candidate.lower(draft)
        return Part(self.region, *draft.finish(engine), self.schedule(engine, candidate), candidate.estimate_us)

    def best(self) -> Part:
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


def survey(region: Region, sizes: Values, target: Target, pins: Knobs, addresses: Values | None = None) -> Survey:
    """Everything that could compute a region. Tensors are taken to be aligned unless `addresses` says otherwise."""
    shape, addresses = SHAPES[region.shape], addresses or dict.fromkeys(region.program.tensors, 0)
    form = shape.normalise(region.program, sizes)
    request = Request(target, plan_values(sizes, target.sm_count, addresses), pins)
    candidates, rejections = [], []
    for engine in shape.engines:
        if pins.get("engine", engine.name) != engine.name:
            continue
        for answer in _misfits(engine, pins) or engine.propose(form, request):
            if isinstance(answer, Candidate):
                candidates.append((engine.name, answer))
            else:
                rejections.append((engine.name, answer))
    return Survey(region, request, sorted(candidates, key=lambda pair: pair[1].estimate_us), rejections)


def signature(region: Region, sizes: Values) -> str:
    """The region with its names forgotten, as a tuning table keys it."""
    shape = SHAPES[region.shape]
    return shape.signature(shape.normalise(region.program, sizes), sizes)


def has_knobs(region: Region, pins: Knobs) -> bool:
    """Whether some engine for this shape of region has all of these knobs."""
    engines = SHAPES[region.shape].engines
    return any(pins.get("engine", x.name) == x.name and not _misfits(x, pins) for x in engines)


def _misfits(engine: Engine, pins: Knobs) -> list[Rejection]:
    return [
        Rejection({}, f"its {name} is {describe(engine.knobs[name])}" if name in engine.knobs else f"it has no {name}")
        for name, value in pins.items()
        if name not in ("engine", *COMMON_KNOBS) and not (name in engine.knobs and fits(value, engine.knobs[name]))
    ]
