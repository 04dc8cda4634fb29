"""What a model needs from its formula and its data."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias, get_args

from numpy.typing import ArrayLike

from regformula.errors import Error, FormulaError, choose, listing
from regformula.formula.parser import as_groups
from regformula.formula.terms import Formula, Term, Variable, term_code, term_key, term_label

ResponseKind: TypeAlias = Literal[
    "numbers", "counts", "limited", "trials", "labels", "ordered", "censored"
]


@dataclass(frozen=True, eq=False)
class Needs:
    """What an estimator's method ``needs(formula)`` returns.

    The parser gives no meaning to bars, brackets or grouped terms. An estimator takes out of the
    formula those that it understands, and names them here. Any that it leaves are refused, except
    that one bar means absorbed factors if the estimator `supports` "absorbed".

    A row is fitted only if it is complete in everything that is named here.

    Attributes
    ----------
    formula : Formula
        The response, and the terms and offsets of the main design.
    response : {"numbers", "counts", "limited", "trials", "labels", "ordered", "censored"}
        How to read the left side, and so what ``design.response`` holds and ``weights=`` means.

        - "numbers": measurements, or 0 and 1 for booleans or two labels.
        - "counts": numbers that are counts or rates.
        - "limited": numbers that the estimator censors itself, as at a tobit model's limits.
        - "trials": also ``cbind(successes, failures)``, as a share weighted by the trials.
        - "labels": the codes 0, 1, ... of the labels in ``design.schema.outcomes``.
        - "ordered": the same, in order. Text with no declared order is an error.
        - "censored": the time of ``Surv(time, event)``. The row column "event" is 1 or 0, and
          ``Surv(start, stop, event)`` adds "start". ``design.schema.censoring`` is "right",
          "left" or "counting".
    parts : mapping of str to Formula or str
        Further designs on the same rows, such as a second equation: ``design.part(name)``.
    groups : mapping of str to Term, str or array
        Ways to group the rows, such as ``"state^year"``. ``design.group(name)`` has an integer
        code for each row, and ``design.schema.groups[name]`` the labels.
    columns : mapping of str to Variable, str or array
        Further numbers for each row: ``design.column(name)``.
    predicts_with : collection of str
        The parts, groups and columns that new rows must supply for a prediction. The others are
        read from new rows only on request.
    absorbed : tuple of Term
        The factors to absorb.
    clusters : tuple of Term
        Clusters that the formula itself names, as ``cluster(id)`` does.

    Examples
    --------
    A second equation after a bar, by default an intercept alone::

        def needs(self, formula):
            precision = formula.bars[0] if formula.bars else "1"
            main = dataclasses.replace(formula, bars=formula.bars[1:])
            return rf.Needs(main, parts={"precision": precision})
    """

    formula: Formula
    response: ResponseKind = "numbers"
    parts: Mapping[str, Formula | str] = field(default_factory=dict)
    groups: Mapping[str, Term | str | ArrayLike] = field(default_factory=dict)
    columns: Mapping[str, Variable | str | ArrayLike] = field(default_factory=dict)
    predicts_with: Collection[str] = ()
    absorbed: tuple[Term, ...] = ()
    clusters: tuple[Term, ...] = ()

    def __post_init__(self) -> None:
        choose("kind of response", self.response, _KINDS)
        names = [*self.parts, *self.groups, *self.columns]
        if len(set(names)) < len(names):
            raise Error(f"Parts, groups and columns need distinct names, not {listing(names)}.")
        for name in self.predicts_with:
            choose("name in predicts_with", name, names)

    def absorbing(self) -> Needs:
        """Return the needs with the formula's one bar, if it has just one, read as absorbed."""
        formula = self.formula
        if len(formula.bars) != 1 or formula.bars[0].left:
            return self
        absorbed = as_groups(formula.bars[0])
        _check_not_instruments(formula, absorbed)
        main = replace(formula, bars=(), removed=formula.removed + formula.bars[0].removed)
        return replace(self, formula=main, absorbed=self.absorbed + absorbed)


_KINDS = get_args(ResponseKind)


def _check_not_instruments(formula: Formula, absorbed: tuple[Term, ...]) -> None:
    """Refuse AER's ``y ~ educ + exper | z + exper``, which repeats its exogenous terms."""
    keys = {term_key(term) for term in formula.terms if term}
    repeated = [term for term in absorbed if term_key(term) in keys]
    # Instruments would leave an endogenous term on the left and an excluded one on the right.
    if 0 < len(repeated) < min(len(keys), len(absorbed)):
        raise FormulaError(
            f"{term_label(repeated[0])} is on both sides of '|'. If instruments follow the bar, "
            "use rf.iv. If absorbed factors do, remove it on the left."
        )


def unsupported(formula: Formula) -> FormulaError:
    """Return the error for a formula with parts that its model has not taken."""
    if formula.grouped:
        term = formula.grouped[0]
        return FormulaError(
            f"{term} is a random effect. Mixed models are fitted by rf.mixedlm and rf.mixedglm. "
            f"For fixed effects add C({term.group[0].code}), and for clustered errors use "
            f'fit(cluster="{term_code(term.group)}").'
        )
    if formula.brackets or any(bar.left for bar in formula.bars):
        return FormulaError("This formula has instruments, which only rf.iv takes.")
    if len(formula.bars) > 1:
        return FormulaError(
            "This model takes at most one '|'. Join absorbed factors with '+', or for "
            "instruments use rf.iv."
        )
    example = "".join(f", as in C({v.code})" for v in formula.bars[0].variables[:1])
    return FormulaError(
        f"Absorbing factors with '|' is not supported here. Replace '|' with '+' and add them as "
        f"terms{example}. For instruments use rf.iv, and for a zero model rf.zeroinfl."
    )
