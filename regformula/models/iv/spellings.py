"""Read the regressors and the instruments from a formula, in any package's spelling."""

from __future__ import annotations

from dataclasses import replace

from regformula.design.needs import Needs
from regformula.errors import FormulaError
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
