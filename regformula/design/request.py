"""What to compile: a formula, the options that go with its rows, and what its model needs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias, get_args

from numpy.typing import ArrayLike

from regformula.data.source import Source
from regformula.errors import Error, FormulaError, choose, listing
from regformula.expressions.scope import column_in
from regformula.formula.algebra import DOT
from regformula.formula.expressions import names
from regformula.formula.parser import as_groups, parse
from regformula.formula.terms import Formula, Term, Variable, term_code, term_key, term_label

ResponseKind: TypeAlias = Literal[
    "numbers", "counts", "limited", "trials", "labels", "ordered", "censored", "competing"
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
    response : str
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
        - "competing": the same, but the event may also be a factor whose first level is censoring.
          "event" is then 0, or 1, 2, ... for the labels in ``design.schema.causes``.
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
    may_be_wide : bool
        Whether to allow up to 100,000 columns, however few the rows. Such an estimator must form
        no square matrix of them, and so gives no covariance.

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
    may_be_wide: bool = False

    def __post_init__(self) -> None:
        choose("kind of response", self.response, get_args(ResponseKind))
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


def unsupported(formula: Formula, may_be_mixed: bool = False) -> FormulaError:
    """Return the error for a formula with parts that its model has not taken.

    ``may_be_mixed`` says whether some mixed model takes its kind of response.
    """
    if formula.grouped:
        term = formula.grouped[0]
        mixed = (
            "Mixed models are fitted by rf.mixedlm, for a measured response, and by rf.mixedglm, "
            "for a binomial, Poisson or negative binomial one."
            if may_be_mixed
            else "This model has no mixed form."
        )
        return FormulaError(
            f"{term} is a random effect. {mixed} In its place, add C({term.group[0].code}) for "
            f'fixed effects, or use fit(cluster="{term_code(term.group)}") for clustered errors.'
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


@dataclass(frozen=True)
class SurveyMethod:
    """The settings of a survey's covariance, as `regformula.Survey` describes them.

    Attributes
    ----------
    name, factors
        How the replicates were made, and what multiplies each one's squared deviation.
    """

    lonely: str = "fail"
    df: float | None = None
    name: str = ""
    factors: tuple[float, ...] = ()
    mse: bool = False


@dataclass(frozen=True)
class SurveyRequest:
    """What a `regformula.Survey` has besides its weights, with all text parsed."""

    method: SurveyMethod
    strata: Variable | None = None
    clusters: Variable | None = None
    fpc: Variable | None = None
    replicates: tuple[Variable, ...] = ()


# That of a sample with nothing but weights.
ONLY_WEIGHTS = SurveyRequest(SurveyMethod())


@dataclass(frozen=True)
class Request:
    """A formula with its weights, offsets, clusters and subset, and what its model needs.

    Attributes
    ----------
    weights_are : {"variances", "counts", "unsettled"}
        What ``weights`` are. Those of ``weights=`` are unsettled until the response has been seen.
    panel : tuple, optional
        The variables that name a row's unit, and its time.
    response, parts, groups, columns, predicts_with, may_be_wide
        As in `Needs`, but with all text parsed.
    """

    formula: Formula
    weights: Variable | None = None
    frequencies: Variable | None = None
    offsets: tuple[Variable, ...] = ()
    clusters: tuple[Term, ...] = ()
    subset: Variable | None = None
    missing: str = "drop"
    response: ResponseKind = "numbers"
    parts: Mapping[str, Formula] = field(default_factory=dict)
    groups: Mapping[str, Term] = field(default_factory=dict)
    columns: Mapping[str, Variable] = field(default_factory=dict)
    predicts_with: tuple[str, ...] = ()
    panel: tuple[Term, Variable] | None = None
    sampling_weights: Variable | None = None
    weights_are: Literal["variances", "counts", "unsettled"] = "variances"
    survey: SurveyRequest | None = None
    singletons: str | None = None
    may_be_wide: bool = False

    def weighted_like(self, other: Request) -> Request:
        """Return the request with another's weights."""
        if not any(r.weights or r.frequencies or r.sampling_weights for r in (self, other)):
            return self
        return replace(
            self,
            weights=other.weights,
            frequencies=other.frequencies,
            sampling_weights=other.sampling_weights,
            weights_are=other.weights_are,
        )


def expand(text: str, source: Source, sharing: Sequence[object] = ()) -> Formula:
    """Parse a formula, with ``.`` for every column that has no other role in it.

    The parts in ``sharing`` keep no column from ``.``.
    """
    if not isinstance(text, str):
        raise TypeError(
            f'The formula comes first, as a string such as "y ~ x", not {type(text).__name__}.'
        )
    formula = parse(text)
    if "." not in text or not any(DOT in term for term in formula.terms):
        return formula
    bars = tuple(bar for bar in formula.bars if bar not in sharing)
    taken = _in_other_roles(replace(formula, bars=bars))
    return parse(text, other_columns(taken, source))


def other_columns(taken: list[Variable], source: Source) -> tuple[str, ...]:
    """Return the columns that none of the variables reads."""
    found = (column_in(name, source) for variable in taken for name in names(variable.tree))
    used = {match[0] for match in found if match}
    return tuple(name for name in source.names if name not in used)


def _in_other_roles(formula: Formula) -> list[Variable]:
    taken = [formula.response] if formula.response else []
    for part in (*formula.bars, *formula.brackets):
        taken += [variable for term in (*part.left, *part.terms) for variable in term]
    return taken + [variable for grouped in formula.grouped for variable in grouped.group]
