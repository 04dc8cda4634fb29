"""Read the regressors and the instruments from a formula, in any package's spelling."""

from __future__ import annotations

from dataclasses import replace

from regformula.design.binding import inputs_of
from regformula.design.needs import Needs
from regformula.design.schema import Schema
from regformula.errors import FormulaError
from regformula.expressions.nodes import Apply, Kind, Node, walk
from regformula.expressions.spelling import spell_node
from regformula.formula.operands import DOT
from regformula.formula.parser import as_groups, parse, update
from regformula.formula.terms import Formula, Term, in_order, term_key, term_label

# The part of the design that has all instruments, the exogenous regressors among them.
INSTRUMENTS = "instruments"

_SPELLINGS = (
    'Write "y ~ x | endogenous ~ z", with any absorbed factors between: '
    '"y ~ x | firm | endogenous ~ z".'
)


def needs_of(formula: Formula) -> Needs:
    """Return all regressors as the main formula, and all instruments as a part."""
    equations = [*formula.brackets, *(bar for bar in formula.bars if bar.left)]
    bars = [bar for bar in formula.bars if not bar.left]
    main = replace(formula, bars=(), brackets=())
    if len(equations) == 1 and len(bars) <= 1:
        # fixest's y ~ x | firm | e ~ z, and linearmodels' y ~ x + [e ~ z].
        needs = _with_equation(main, equations[0].left, equations[0])
        return replace(needs, absorbed=as_groups(bars[0]) if bars else ())
    if not equations and len(bars) == 1:
        # AER's y ~ x + e | x + z, or y ~ x + e | . - e + z.
        instruments = bars[0]
        if DOT in instruments.variables:
            regressors = Formula(None, main.terms)
            instruments = parse(update(regressors, str(instruments)))
        return _needs(main, replace(instruments, has_caret=bars[0].has_caret))
    if not equations and len(bars) == 2:
        # ivreg's y ~ x | e | z.
        return _with_equation(main, tuple(term for term in bars[0].terms if term), bars[1])
    problem = "has too many parts" if equations or bars else "has no instruments"
    raise FormulaError(f"The formula {problem}. {_SPELLINGS}")


def _with_equation(exogenous: Formula, endogenous: tuple[Term, ...], excluded: Formula) -> Needs:
    keys = {term_key(term) for term in endogenous}
    for terms, role in ((exogenous.terms, "exogenous"), (excluded.terms, "an instrument")):
        if both := [term for term in terms if term_key(term) in keys]:
            raise FormulaError(f"{term_label(both[0])} is both endogenous and {role}. {_SPELLINGS}")
    if DOT in excluded.variables:
        raise FormulaError(f"List the instruments, without '.'. {_SPELLINGS}")
    # The first part alone says whether there is an intercept.
    terms = (*exogenous.terms, *(term for term in excluded.terms if term))
    main = replace(exogenous, terms=in_order((*exogenous.terms, *endogenous)))
    return _needs(main, replace(excluded, terms=terms))


def _needs(main: Formula, instruments: Formula) -> Needs:
    if instruments.offsets:
        raise FormulaError("An offset() is no instrument. Put it among the regressors.")
    # With the exogenous terms first, it is a redundant instrument that is aliased.
    keys = {term_key(term) for term in main.terms}
    terms = sorted(instruments.terms, key=lambda term: term_key(term) not in keys)
    return Needs(main, parts={INSTRUMENTS: replace(instruments, terms=tuple(terms))})


def check_exogenous(schema: Schema) -> None:
    """Refuse an exogenous term that is computed from an endogenous one, as ``m:e`` is from ``e``.

    A lag is a column of its own, and may be exogenous.
    """

    def columns(term: Term) -> set[str]:
        items = inputs_of(term, schema.variables, schema.inputs.atoms, schema.inputs.factors)
        return {name for item in items for name in item.node.columns if not _shifts(item.node)}

    regressors = {term_key(term): term for term in schema.formula.terms if term}
    instruments = {term_key(term): term for term in schema.parts[INSTRUMENTS].terms if term}
    endogenous = [term for key, term in regressors.items() if key not in instruments]
    exogenous = [term for key, term in regressors.items() if key in instruments]
    excluded = [term for key, term in instruments.items() if key not in regressors]
    for source in endogenous:
        needed = columns(source)
        for term in exogenous:
            if needed and needed <= columns(term):
                raise FormulaError(_how_to_instrument(term, source, excluded))


def _shifts(node: Node) -> bool:
    """Return whether a node holds a lag in pandas' spelling."""
    return any(
        isinstance(part, Apply)
        and part.function.kind is Kind.WHOLE
        and ".shift(" in spell_node(part)
        for part in walk(node)
    )


def _how_to_instrument(term: Term, source: Term, excluded: list[Term]) -> str:
    z = ":".join(variable.code for variable in excluded[0]) if excluded else "z"
    others = [variable.code for variable in term if variable not in source]
    is_interaction = len(others) < len(term) and others
    further = ":".join([*others, z]) if is_interaction else f"I({z} ** 2)"
    e, code = (":".join(variable.code for variable in t) for t in (source, term))
    return (
        f"{term_label(term)} is computed from {term_label(source)}, which is endogenous, so it "
        "cannot be exogenous. List it among the endogenous terms, with a further instrument, as "
        f'in "y ~ ... | {e} + {code} ~ {z} + {further}". If it truly is exogenous, store it as a '
        "column of the data."
    )
