"""What `kgen explain` prints."""

import re
from collections.abc import Iterator

from kgen.check.advice import advice
from kgen.check.floor import work_of
from kgen.cli.display import counted
from kgen.engines.pins import pinned
from kgen.engines.schedule import Rejection, format_knobs
from kgen.engines.select import Survey, signature
from kgen.errors import Unsupported
from kgen.model.graph import Load, Node, Pick, Product, Reduce, walk
from kgen.model.problem import Problem
from kgen.model.program import Tensor
from kgen.partition.search import Decision, Outcome, Search
from kgen.plan import Part, plan_values
from kgen.tables.targets import Target
from kgen.toolchain.binary import compile_instance

_Sections = dict[str, list[str]]
_VERBS: dict[type, str] = {Product: "multiplies", Reduce: "reduces", Pick: "picks from or by"}


def spoken_bytes(count: int) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"


def explain(problem: Problem, target: Target, tuned: bool, alternatives: int) -> tuple[list[str], bool]:
    """The lines, and whether each schedule that the problem asks for could be built."""
    lines, built = [f"{problem.name} on {target.name}"], True
    search = Search(problem.program, problem.sizes, target)
    for pins in pinned(problem.program.kernel, target):
        try:
            outcome = search.decide(pins, tuned)
        except Unsupported as refusal:
            lines.append(f"  unsupported: {refusal}")
            built = False
            continue
        several = len(outcome.decisions) > 1
        for number, decision in enumerate(outcome.decisions, start=1):
            found = search.survey(decision.part.region, {} if decision.entry else decision.pins)
            sections = _of_region(problem, decision, found, alternatives)
            if several:
                lines.append(f"  region {number} of {len(outcome.decisions)}")
                sections = {"stores": list(_stores(problem, outcome, number))} | sections
            lines += _indented(sections, "    " if several else "  ")
        lines += _indented(_of_whole(problem, target, outcome), "  ")
    return lines, built


def _indented(sections: _Sections, indent: str) -> list[str]:
    return [
        f"{indent}{'' if at else title:<13}{row}" for title, rows in sections.items() for at, row in enumerate(rows)
    ]


def _of_region(problem: Problem, decision: Decision, found: Survey, alternatives: int) -> _Sections:
    part = decision.part
    return {
        "normal form": [signature(part.region, problem.sizes)],
        "schedule": [part.schedule],
        "chosen by": [_origin(decision)],
        "instance": [_resources(part)],
        "launches": list(_launches(part, found)),
        "passed over": _losers(part, found, alternatives),
        "rejected": list(_rejections(found)),
    }


def _of_whole(problem: Problem, target: Target, outcome: Outcome) -> _Sections:
    choice, floor_us = outcome.choice, work_of(problem.program, problem.sizes, target, problem.contents).floor_us
    workspace = choice.workspace_bytes(plan_values(problem.sizes, target.sm_count, {}))
    shares = f" ({' + '.join(f'{part.estimate_us:.1f}' for part in choice.parts)})" if len(choice.parts) > 1 else ""
    return {
        "workspace": [spoken_bytes(workspace)] if workspace else [],
        "estimate": [f"{choice.estimate_us:.1f} us{shares}; the floor is {floor_us:.1f} us"],
        "advice": advice(problem.program, problem.sizes, choice),
    }


def _stores(problem: Problem, outcome: Outcome, number: int) -> Iterator[str]:
    """What a region writes, and for whom."""
    regions = outcome.cover.regions
    for tensor in regions[number - 1].program.outputs:
        later = [(at, x) for at, x in enumerate(regions, start=1) if at > number and tensor in x.program.inputs]
        reasons = [] if tensor in outcome.cover.temporaries else ["it is an output"]
        reasons += [f"region {at} {_use(x.program.nodes, tensor)}" for at, x in later]
        layout, size = f"{tensor.dtype}[{', '.join(tensor.dims)}]", spoken_bytes(tensor.span_bytes(problem.sizes))
        yield f"{_name(outcome, tensor)}: {layout}, {size}, since {' and '.join(reasons)}"


def _use(nodes: tuple[Node, ...], tensor: Tensor) -> str:
    follows: set[Node] = {node for node in nodes if isinstance(node, Load) and node.tensor == tensor.name}
    for node in nodes:
        if follows.intersection(node.args):
            if verb := _VERBS.get(type(node)):
                return f"{verb} it"
            follows.add(node)
    return "reads it"


def _name(outcome: Outcome, tensor: Tensor) -> str:
    """The user's name for what a tensor holds, or for the first value that it goes into."""
    node, labels = outcome.cover.temporaries.get(tensor), outcome.cover.regions[0].program.labels
    if node is None:
        return tensor.name
    if isinstance(node, Load):
        return f"old({node.tensor})"
    users = (x for x in walk(labels) if x in labels and node in walk([x]))
    # No value of the user's has an operand that was changed on its way into a region, as a masked `v` is.
    return labels.get(node) or next((f"a part of {labels[user]}" for user in users), "an operand")


def _origin(decision: Decision) -> str:
    if entry := decision.entry:
        return f"{entry.at}, where it took {entry.time_us:.2f} us on the {entry.gpu}"
    if decision.pins:
        return f"the schedule line ({format_knobs(decision.pins)}), and the cost model for any other knob"
    return "the cost model"


def _resources(part: Part) -> str:
    binary = compile_instance(part.instance)
    spills = f"{binary.spill_bytes} bytes spilled" if binary.spill_bytes else "no spills"
    return f"{part.instance.name}: {binary.registers} registers, {spills}"


def _launches(part: Part, found: Survey) -> Iterator[str]:
    for launch in part.plan.launches:
        clusters = f" in clusters of {launch.cluster}" if launch.cluster > 1 else ""
        blocks = f"{counted(launch.blocks(found.request.values), 'block')}{clusters} of {launch.threads} threads"
        yield f"{launch.entry}: {blocks}, {spoken_bytes(launch.shared_bytes)} of shared memory"


def _losers(part: Part, found: Survey, count: int) -> list[str]:
    """The best of each engine first, since the runners-up are mostly near copies of the winner."""
    texts = [(engine, x.estimate_us, found.schedule(engine, x)) for engine, x in found.candidates]
    others = [row for row in texts if row[2] != part.schedule]
    leaders = {engine: (engine, estimate, text) for engine, estimate, text in reversed(others)}
    shown = sorted(list(dict.fromkeys([*leaders.values(), *others]))[:count], key=lambda row: row[1])
    left = len(others) - len(shown)
    rest = [f"and {left} more" if shown else counted(left, "schedule")] if left else []
    return [*(f"{estimate:.1f} us: {text}" for _, estimate, text in shown), *rest]


def _rejections(found: Survey) -> Iterator[str]:
    """One for each reason, whatever numbers it has."""
    groups: dict[tuple[str, str], list[Rejection]] = {}
    for engine, rejection in found.rejections:
        if rejection.matters:
            groups.setdefault((engine, re.sub(r"\d+", "", rejection.reason)), []).append(rejection)
    for (engine, _), (first, *rest) in groups.items():
        which = f" with {format_knobs(first.knobs)}{f', and {len(rest)} more' if rest else ''}" if first.knobs else ""
        yield f"{engine}{which}: {first.reason}"
