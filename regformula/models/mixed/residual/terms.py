"""Read ``correlation="ar1(t | id)"``, ``variance="by(arm)"`` and the term ``us(visit | id)``."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from regformula import limits
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.errors import FormulaError, choose
from regformula.formula import parser
from regformula.formula.expressions import Literal, Name
from regformula.formula.terms import Formula, Term, Variable, is_call, term_code, term_key
from regformula.formula.tokens import Token, bracket_end, spell, split, tokenize

# The name under which a design holds the covariate of the variance function.
COVARIATE = "variance="
# The structures whose positions may be several coordinates.
SPATIAL = ("exp", "gauss", "spherical")
# The structures whose positions are labels, and not numbers.
_BY_LABEL = ("cs", "unstructured", "us")
_KINDS = ("ar1", "arma", *_BY_LABEL, *SPATIAL)


def as_text(labels: Iterable[object]) -> list[str]:
    """Return the labels of groups as text, with those of crossed ones as a:b."""
    return [":".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in labels]


@dataclass(frozen=True)
class CorrelationTerm:
    """A structure such as ``arma(t | id, p=1, q=1)``.

    With no ``positions`` the rows count in their order, and with no ``group`` all are one series.
    """

    text: str
    kind: str
    positions: tuple[Variable, ...]
    group: Term
    p: int = 0
    q: int = 0
    nugget: bool = False

    @classmethod
    def parse(cls, text: str) -> CorrelationTerm:
        """Read the text of ``correlation=``."""
        kind, (form, *options) = _call(text, "correlation", _KINDS, "ar1(t | id)")
        sides = split(form, "|")
        if len(sides) > 2 or not all(sides) or not all(split(sides[0], "+")):
            raise FormulaError(f"Write {text} as {kind}(position | group), or {kind}(position).")
        is_order = spell(sides[0]) == "1"
        positions = () if is_order else tuple(map(parser.read_variable, split(sides[0], "+")))
        if len(positions) > 1 and kind not in SPATIAL:
            raise FormulaError(
                f"{kind}() takes one position. Put a sum in I(). For coordinates use exp()."
            )
        group = _group(kind, sides[1]) if len(sides) == 2 else ()
        if not group and kind in _BY_LABEL:
            raise FormulaError(f"{text} needs groups, as in {kind}({spell(sides[0])} | id).")
        settings = dict(_setting(kind, tokens) for tokens in options)
        p, q, nugget = (settings.get(name, 0) for name in ("p", "q", "nugget"))
        if kind == "arma" and not p + q:
            raise FormulaError("arma() needs its orders, as in arma(t | id, p=1, q=1).")
        return cls(spell(tokenize(text)), kind, positions, group, p, q, bool(nugget))

    @property
    def position_names(self) -> list[str]:
        """The names of the positions in a design. The groups are under the term's ``text``."""
        return [f"position {variable.label}" for variable in self.positions]

    @property
    def is_unstructured(self) -> bool:
        """Whether each pair of positions has its own correlation."""
        return self.kind in ("unstructured", "us")

    def is_within(self, other: CorrelationTerm) -> bool:
        """Return whether this structure is nested in another."""
        if term_key(self.group) != term_key(other.group):
            return False
        other_is_general = other.is_unstructured
        if self.kind == "cs":
            return other_is_general or other.kind == "cs"
        if self.positions != other.positions:
            return False
        if self.kind == "ar1" and other.kind != "ar1":
            return other_is_general or other.p > 0 or (other.kind == "exp" and other.nugget)
        has_all = self.p <= other.p and self.q <= other.q and self.nugget <= other.nugget
        return other_is_general or (self.kind == other.kind and has_all)


def _call(
    text: str, keyword: str, kinds: tuple[str, ...], example: str
) -> tuple[str, list[list[Token]]]:
    """Return the function and the arguments of a text that is one call."""
    tokens = tokenize(text) if isinstance(text, str) else []
    if len(tokens) < 4 or tokens[1].text != "(" or bracket_end(tokens, 1) != len(tokens):
        raise FormulaError(f'{keyword}= takes one term, such as "{example}", not {text!r}.')
    choose(f"function for {keyword}=", tokens[0].text, kinds)
    return tokens[0].text, split(tokens[2:-1], ",")


def _group(kind: str, tokens: list[Token]) -> Term:
    """Return the groups. Those of ``a/b`` are, as in nlme, the levels of b within a."""
    levels = split(tokens, "/")
    if len(levels) > 1 and kind == "us":
        raise FormulaError(
            "us() fits one covariance for all subjects, so write us(visit | id). For variances "
            'that differ by arm, use correlation="unstructured(visit | id)" with '
            'variance="by(arm^visit)".'
        )
    groups = parser.parse_groups(":".join(map(spell, levels)))
    if len(groups) > 1:
        raise FormulaError(f"{kind}() takes one grouping. Cross several as a^b.")
    return groups[0]


def _setting(kind: str, tokens: list[Token]) -> tuple[str, int]:
    known = ["p", "q"] if kind == "arma" else ["nugget"] if kind in SPATIAL else []
    if len(tokens) != 3 or tokens[1].text != "=" or tokens[0].text not in known:
        takes = " and ".join(f"{name}=" for name in known) or "nothing"
        raise FormulaError(f"After its groups {kind}() takes {takes}, not {spell(tokens)!r}.")
    name, value = tokens[0].text, tokens[2].text
    if name == "nugget":
        choose("value for nugget=", value.capitalize(), ["True", "False"])
        return name, value.capitalize() == "True"
    if not value.isdecimal() or int(value) > limits.ARMA_ORDER:
        raise FormulaError(f"{name}= is a whole number up to {limits.ARMA_ORDER}, not {value}.")
    return name, int(value)


@dataclass(frozen=True)
class VarianceTerm:
    """A function such as ``power(x)``. With no ``variables`` it is of the fitted values."""

    kind: str
    variables: Term

    @classmethod
    def parse(cls, text: str) -> VarianceTerm:
        """Read the text of ``variance=``."""
        kind, arguments = _call(text, "variance", ("by", "power", "exp"), "by(arm)")
        if kind == "by":
            return cls(kind, parser.crossed_in(parser.parse_expression(text), kind))
        if len(arguments) > 1 or len(split(arguments[0], "|")) > 1:
            raise FormulaError(f"{kind}() takes one column or expression, or the word fitted.")
        variable = parser.read_variable(arguments[0])
        if isinstance(variable.tree, Literal):
            raise FormulaError(f"{text} needs a column. For known variances use var_weights=.")
        is_fitted = variable.code == "fitted" and isinstance(variable.tree, Name)
        return cls(kind, () if is_fitted else (variable,))

    @property
    def text(self) -> str:
        """The term as it is typed."""
        return f"{self.kind}({term_code(self.variables) or 'fitted'})"

    def is_within(self, other: VarianceTerm) -> bool:
        """Return whether this is a special case of another."""
        is_coarser = bool(self.variables) and term_key(self.variables) <= term_key(other.variables)
        return self == other or (other.kind == "by" and is_coarser)


@dataclass(frozen=True)
class ResidualTerms:
    """A model's ``correlation=`` and ``variance=``. It is false if it has neither."""

    correlation: CorrelationTerm | None = None
    variance: VarianceTerm | None = None

    @classmethod
    def parse(cls, correlation: str | None, variance: str | None) -> ResidualTerms:
        """Read the two keywords."""
        term = None if correlation is None else CorrelationTerm.parse(correlation)
        if term is None or term.kind != "us":
            return cls(term, None if variance is None else VarianceTerm.parse(variance))
        if variance is not None or not term.positions:
            raise FormulaError(
                "us(visit | id) gives each visit its own variance. For other variances, or visits "
                'in the order of the rows, use correlation="unstructured(visit | id)".'
            )
        return cls(term, VarianceTerm("by", term.positions))

    def __bool__(self) -> bool:
        return bool(self.correlation or self.variance)

    def _with_us(self, texts: list[str]) -> ResidualTerms:
        """Return the terms that a formula's ``us()`` stands for, or these if it has none."""
        if not texts:
            return self
        if self or len(texts) > 1:
            raise FormulaError(
                f"{texts[0]} is the whole covariance of the residuals. Give it once, and without "
                "correlation= or variance=."
            )
        return self.parse(texts[0], None)

    def added_to(self, needs: Needs) -> Needs:
        """Return a model's needs with those of the residuals, and with ``us()`` taken out."""
        formula, texts = _without_us(needs.formula)
        terms, groups, columns = self._with_us(texts), dict(needs.groups), dict(needs.columns)
        if correlation := terms.correlation:
            positions = dict(zip(correlation.position_names, correlation.positions, strict=True))
            if correlation.kind in _BY_LABEL:
                groups |= {name: (variable,) for name, variable in positions.items()}
            else:
                columns |= positions
            if correlation.group:
                groups[correlation.text] = correlation.group
        if terms.variance and terms.variance.kind == "by":
            groups[COVARIATE] = terms.variance.variables
        elif terms.variance and terms.variance.variables:
            columns[COVARIATE] = terms.variance.variables[0]
        return replace(needs, formula=formula, groups=groups, columns=columns)

    def in_design(self, design: Design) -> ResidualTerms:
        """Return these terms, or the ``us()`` that the design's formula had."""
        names = () if self else design.schema.inputs.groups
        return self._with_us([name for name in names if name.startswith("us(")])

    def is_within(self, other: ResidualTerms) -> bool:
        """Return whether this covariance of the residuals is nested in another."""
        if self.variance and not (other.variance and self.variance.is_within(other.variance)):
            return False
        own, others = self.correlation, other.correlation
        return own is None or (others is not None and own.is_within(others))

    def __str__(self) -> str:
        if self.correlation and self.correlation.kind == "us":
            return self.correlation.text
        return " with ".join(term.text for term in (self.correlation, self.variance) if term)


def _without_us(formula: Formula) -> tuple[Formula, list[str]]:
    """Return a formula without its ``us()`` terms, and the text of each."""
    taken = [term for term in formula.terms if any(is_call(v, "us") for v in term)]
    if any(len(term) > 1 for term in taken):
        raise FormulaError("us() cannot be part of an interaction. Add it with '+'.")
    kept = tuple(term for term in formula.terms if term not in taken)
    return replace(formula, terms=kept), [term[0].code for term in taken]
