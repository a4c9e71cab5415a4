"""Ways to break an instance or its plan. Each one fails if what it looks for is gone."""

import re
from dataclasses import replace

from kgen.plan import TensorMap


def in_part(choice, **changes):
    """Of the part that should take longest."""
    parts = (replace(x, **changes) if x.instance == choice.instance else x for x in choice.parts)
    choice = replace(choice, parts=tuple(parts))
    return choice.parts[0].alone if len(choice.parts) == 1 else choice


def in_source(pattern, replacement, which=None):
    """Replace every match in the kernels' text, or only the `which`-th."""

    def plant(choice):
        body = choice.instance.body
        matches = list(re.finditer(pattern, body))
        assert matches, f"{pattern} is no longer in the source"
        for match in reversed(matches if which is None else [matches[which]]):
            body = body[: match.start()] + match.expand(replacement) + body[match.end() :]
        return in_part(choice, instance=replace(choice.instance, body=body))

    return plant


def without(call, which=None):
    """Leave out a call that takes no arguments."""
    return in_source(rf"\b{call}(<[^;]*?>)?\(\)", "void()", which)


def wrapped(call, definition):
    """Send the calls of a wrapper to `planted`, which the definition gives and which may call the wrapper."""

    def plant(choice):
        instance = in_source(rf"\b{call}\b(?=[(<])", "planted")(choice).instance
        return in_part(choice, instance=replace(instance, body=f"{definition}\n{instance.body}"))

    return plant


def in_plan(change):
    def plant(choice):
        plan = change(choice.plan)
        assert plan != choice.plan, "the plan no longer has what was to be changed"
        return in_part(choice, plan=plan)

    return plant


def in_launches(change):
    return in_plan(lambda plan: replace(plan, launches=tuple(map(change, plan.launches))))


def in_arguments(change):
    """`change` takes the value of each of a kernel's arguments."""
    return in_launches(lambda x: replace(x, fields=tuple(replace(f, value=change(f.value)) for f in x.fields)))


def in_tensor_map(tensor, change):
    return in_arguments(lambda x: change(x) if isinstance(x, TensorMap) and x.base.buffer == tensor else x)


def in_sizes(**changes):
    """The kernel is told other sizes than the problem has."""
    return in_arguments(lambda x: x.substitute(changes) if hasattr(x, "substitute") else x)


def in_region(at, plant):
    """Plant a fault in one part, as if that were the whole kernel."""

    def planted(choice):
        parts = list(choice.parts)
        (parts[at],) = plant(parts[at].alone).parts
        return replace(choice, parts=tuple(parts))

    return planted
