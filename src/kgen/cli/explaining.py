"""What `kgen explain` prints."""

from collections.abc import Iterator

from kgen.check.floor import work_of
from kgen.engines.pins import pinned
from kgen.engines.schedule import Knobs, format_knobs
from kgen.engines.select import Survey, choose, signature, survey
from kgen.engines.tuning import look_up
from kgen.errors import Unsupported
from kgen.model.problem import Problem
from kgen.plan import Choice
from kgen.tables.targets import Target
from kgen.toolchain.binary import compile_instance


def explain(problem: Problem, target: Target, tuned: bool, alternatives: int) -> tuple[list[str], bool]:
    """The lines, and whether each schedule that the problem asks for could be built."""
    lines, built = [f"{problem.name} on {target.name}"], True
    for pins in pinned(problem.program.kernel, target):
        try:
            choice = choose(problem.program, problem.sizes, target, pins, tuned=tuned)
        except Unsupported as refusal:
            lines.append(f"  unsupported: {refusal}")
            built = False
            continue
        found = survey(problem.program, problem.sizes, target, pins)
        sections = {
            "normal form": [signature(problem.program, problem.sizes)],
            "schedule": [choice.schedule],
            "chosen by": [_origin(problem, target, pins, choice, tuned)],
            "estimate": [_estimate(problem, target, choice)],
            "instance": [_resources(choice)],
            "launches": list(_launches(choice, found)),
            "passed over": _losers(choice, found, alternatives),
            "rejected": list(_rejections(found)),
        }
        for title, rows in sections.items():
            lines += [f"  {'' if index else title:<13}{row}" for index, row in enumerate(rows)]
    return lines, built


def _origin(problem: Problem, target: Target, pins: Knobs, choice: Choice, tuned: bool) -> str:
    if pins:
        return f"the schedule line ({format_knobs(pins)}), and the cost model for any other knob"
    entry = look_up(problem.program, target, signature(problem.program, problem.sizes)) if tuned else None
    if entry and entry.schedule == choice.schedule:
        return f"{entry.at}, where it took {entry.time_us:.2f} us on the {entry.gpu}"
    return "the cost model"


def _estimate(problem: Problem, target: Target, choice: Choice) -> str:
    work = work_of(problem.program, problem.sizes, target)
    return f"{choice.estimate_us:.1f} us; the floor is {work.floor_us:.1f} us"


def _resources(choice: Choice) -> str:
    binary = compile_instance(choice.instance)
    spills = f"{binary.spill_bytes} bytes spilled" if binary.spill_bytes else "no spills"
    return f"{choice.instance.name}: {binary.registers} registers, {spills}"


def _launches(choice: Choice, found: Survey) -> Iterator[str]:
    values = found.request.values
    for launch in choice.plan.launches:
        clusters = f" in clusters of {launch.cluster}" if launch.cluster > 1 else ""
        blocks = f"{launch.blocks(values)} blocks{clusters} of {launch.threads} threads"
        yield f"{launch.entry}: {blocks}, {launch.shared_bytes} bytes of shared memory"
    if workspace := choice.plan.workspace_bytes(values):
        yield f"with {workspace} bytes of workspace"


def _losers(choice: Choice, found: Survey, count: int) -> list[str]:
    """The best of each engine first, since the runners-up are mostly near copies of the winner."""
    texts = [(engine, x.estimate_us, found.schedule(engine, x)) for engine, x in found.candidates]
    others = [row for row in texts if row[2] != choice.schedule]
    leaders = {engine: (engine, estimate, text) for engine, estimate, text in reversed(others)}
    shown = sorted(list(dict.fromkeys([*leaders.values(), *others]))[:count], key=lambda row: row[1])
    rest = [f"and {len(others) - len(shown)} more"] if len(others) > len(shown) else []
    return [*(f"{estimate:.1f} us: {text}" for _, estimate, text in shown), *rest]


def _rejections(found: Survey) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Knobs]] = {}
    for engine, rejection in found.rejections:
        groups.setdefault((engine, rejection.reason), []).append(rejection.knobs)
    for (engine, reason), (first, *rest) in groups.items():
        which = f" with {format_knobs(first)}{f', and {len(rest)} more' if rest else ''}" if first else ""
        yield f"{engine}{which}: {reason}"
