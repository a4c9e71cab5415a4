"""Evaluates a plan's expressions many times, for far less than walking their trees costs."""

from collections.abc import Callable, Iterable, Sequence

from kgen.symbolic import Int, Values

Evaluator = Callable[[Values | Sequence[int]], tuple[int, ...]]


def evaluator(expressions: Iterable[Int], order: Sequence[str] = ()) -> Evaluator:
    """A Python function with one statement for each distinct operation. A comparison gives a bool.

    It takes the variables by name or, if they have an `order`, as a sequence.
    """
    names: dict[Int, str] = {}
    lines = []

    def name_of(expression: Int) -> str:
        if expression.is_const:
            return f"({expression.value})"
        if expression not in names:
            args, op = [name_of(arg) for arg in expression.args], expression.op
            if op == "var":
                text = f"values[{order.index(expression.name) if order else expression.name!r}]"
            else:
                text = f"{op}({', '.join(args)})" if op.isalpha() else f" {op} ".join(args)
            names[expression] = f"x{len(names)}"
            lines.append(f"{names[expression]} = {text}")
        return names[expression]

    results = "".join(f"{name_of(expression)}, " for expression in expressions)
    scope: dict[str, Evaluator] = {}
    exec("\n    ".join(["def evaluate(values):", *lines, f"return ({results})"]), scope)
    return scope["evaluate"]
