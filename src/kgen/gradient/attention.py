"""The gradient of a softmax between two products, in a form that needs no whole row of weights.

A weight is exp(logit - logsumexp). The sum along a row of each weight times its gradient is also the sum, over the
channels, of the result times its gradient. So all that a row needs is two numbers.
"""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kgen.gradient.broadcasts import masked, total
from kgen.gradient.rules import Step, product, rounded_type
from kgen.model.build import apply, cast
from kgen.model.graph import Cast, Node, Product, uncast, walk
from kgen.model.program import Program
from kgen.normal.attention import Chain, chain_to


def chains(program: Program) -> list[Chain]:
    """Those whose weights nothing else uses."""
    uses = Counter([*program.results, *(arg for node in program.nodes for arg in node.args)])
    found = filter(None, map(chain_to, program.products))
    return [chain for chain in found if all(uses[x] == 1 for x in _casts(_weights(chain)))]


def rules_of(program: Program) -> dict[Node, Callable[[Any, Step], Node]]:
    """For the nodes that do not follow the rule of their kind."""
    return {
        node: functools.partial(rule, chain)
        for chain in chains(program)
        for node, rule in ((chain.scores, _scores), (chain.softmax, _softmax), (chain.mixed, _mixed))
    }


def _weights(chain: Chain) -> Node:
    return chain.mixed.args[chain.mixed.args[0] is chain.v]


def _casts(node: Node) -> list[Node]:
    """With the value that they start from, which comes first."""
    return walk([node], stop=lambda x: not isinstance(x, Cast))


def _times_weights(chain: Chain, factor: Node | None = None) -> Node:
    logit, tests = chain.masked_logit
    weights = apply("exp", apply("-", logit, chain.logsumexp))
    return functools.reduce(masked, tests, apply("*", weights, factor) if factor else weights)


def _batch(chain: Chain) -> set[str]:
    """An operand that is the same along one of these gets a gradient for each, since no tile could hold the rest."""
    return {*chain.k.dims, *chain.v.dims} & {*chain.softmax.dims} - {*chain.softmax.over}


def _scores(chain: Chain, node: Product, step: Step) -> Node:
    return product(node, step, _batch(chain))


def _mixed(chain: Chain, node: Product, step: Step) -> Node:
    weights = functools.reduce(cast, (x.dtype for x in _casts(_weights(chain))), _times_weights(chain))
    again = replace(node, args=tuple(arg if arg is chain.v else weights for arg in node.args))
    return product(again, step, _batch(chain)) if node.args[step.place] is chain.v else product(node, step)


def _softmax(chain: Chain, node: Node, step: Step) -> Node:
    """The result is rounded as an output would be, so that one can stand for it."""
    g, result = (cast(uncast(x), rounded_type(chain.mixed)) for x in (step.known[chain.mixed], chain.mixed))
    mean = total(apply("*", g, result), (dim for dim in chain.mixed.dims if dim not in node.dims))
    g = _times_weights(chain, apply("-", step.g, mean))
    return total(g, (dim for dim in node.dims if dim not in node.args[0].dims))
