"""Which columns a model uses for their values, and which only as labels.

In a text file the difference matters: as labels, "01" and "1" are two, and as numbers one.
"""

from __future__ import annotations

from collections.abc import Iterable

from regformula.expressions.nodes import Apply, Column, Constant, Node

# The functions that only tell the rows of their arguments apart.
_MAKE_FACTORS = frozenset(
    ["C", "factor", "as.factor", "ordered", "as.ordered", "relevel", "interaction", "as.character"]
)


def columns_by_use(values: Iterable[Node], groups: Iterable[Node]) -> tuple[list[str], list[str]]:
    """Return the columns whose values some expressions need, and those they use as labels.

    ``groups`` are the expressions that are labels themselves, such as clusters.
    """
    for_values: dict[str, None] = {}
    for_labels: dict[str, None] = {}

    def visit(node: Node, is_label: bool) -> None:
        if isinstance(node, Column):
            (for_labels if is_label else for_values)[node.name] = None
        elif isinstance(node, Apply):
            for position, child in enumerate(node.children):
                visit(child, _takes_labels(node, position))

    for node in values:
        visit(node, False)
    for node in groups:
        visit(node, True)
    return list(for_values), list(for_labels)


def _takes_labels(call: Apply, position: int) -> bool:
    """Return whether a function uses one of its arguments only as labels."""
    name = call.function.name
    if name == "i":
        # In i(year, treated), the second is a number.
        return position == 0
    if name == "astype":
        kind = call.children[-1]
        return isinstance(kind, Constant) and kind.value in ("category", "str", "string")
    return name in _MAKE_FACTORS
