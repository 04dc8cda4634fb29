"""Which of a design's variables depend on the rows that it was compiled on."""

from __future__ import annotations

from regformula.design.design import Origin
from regformula.expressions.nodes import Apply, Kind, walk
from regformula.expressions.scope import Resolver
from regformula.formula.terms import Variable


def learned_variables(origin: Origin) -> list[Variable]:
    """Return those that take a mean, knots or the like from the data, or look at other rows."""
    request, resolver = origin.request, Resolver(origin.source, origin.scope)
    formulas = [request.formula, *request.parts.values()]
    terms = [*request.formula.absorbed, *request.clusters, *request.groups.values()]
    variables = [
        *(request.formula.response, request.weights, request.frequencies, request.sampling_weights),
        *(*request.offsets, *request.columns.values()),
        *(variable for formula in formulas for variable in (*formula.variables, *formula.offsets)),
        *(variable for term in terms for variable in term),
    ]

    def learns(variable: Variable) -> bool:
        nodes = walk(resolver.variable(variable.tree))
        return any(isinstance(node, Apply) and node.function.kind != Kind.ROW for node in nodes)

    return [variable for variable in dict.fromkeys(variables) if variable and learns(variable)]
