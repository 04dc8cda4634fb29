"""From the formula's terms such as ``(1 + x | g)`` to the matrix Z, and whether it can be fitted.

The rows' covariance is V = Σᵢ ψᵢVᵢ, where ψ lists the entries of each term's Σ, and σ². Those are
identified if the Vᵢ are linearly independent, which the matrix of the tr(VᵢVⱼ) tells. In
``(1 | g) + (x | g)``, for example, only the sum of the two variances of the intercept is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from regformula import limits
from regformula.data.codes import renumbered
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.request import Needs, ResponseKind
from regformula.errors import DataError, Error, FormulaError, SeparationError
from regformula.formula import parser
from regformula.formula.terms import Formula, Grouped, term_code, term_label
from regformula.formula.terms import Term as FormulaTerm
from regformula.models.mixed.parameters import Parameters
from regformula.models.mixed.structure import Blocks, Effects, Partition, Structure, Term, outer
from regformula.numerics.factorization import factorize

# What statsmodels calls groups that were given as an array.
_UNNAMED = "Group"
# An eigenvalue of standardised cross-products below this is rounding error.
_SINGULAR = 1e-12
# A parameter with less than this share in a flat direction is not part of it.
_UNINVOLVED = 1e-5


def needs_of(
    formula: Formula,
    response: ResponseKind,
    groups: str | ArrayLike | None = None,
    re_formula: str | None = None,
) -> Needs:
    """Return a part for the columns of each random term, and a group for its levels."""
    formula = _with_parentheses(formula)
    parts: dict[str, Formula | str] = {}
    levels: dict[str, FormulaTerm | str | ArrayLike] = {}
    names: dict[frozenset[str], str] = {}
    for term in formula.grouped:
        # a:b and b:a are the same groups.
        name = names.setdefault(frozenset(v.label for v in term.group), term_label(term.group))
        levels.setdefault(name, term.group)
        if not term.effects.terms:
            raise FormulaError(f"{term} has no effects. For an intercept write 1 before the bar.")
        parts[_part_name(term.effects, name, term.correlated)] = term.effects
    if groups is not None:
        name = groups if isinstance(groups, str) else _UNNAMED
        effects = parser.parse(re_formula or "1")
        if effects.response or effects.offsets:
            raise FormulaError(f'Give re_formula as plain terms, like "~x", not {re_formula!r}.')
        levels[name], parts[_part_name(effects, name)] = groups, effects
    elif re_formula is not None:
        raise Error("re_formula= needs groups=. Or write the term in the formula, as (x | g).")
    if not parts:
        raise FormulaError(
            "The model has no random effects. Add a term such as (1 | g), or use rf.ols or rf.glm. "
            "For correlated residuals alone, as with us(), use rf.gls."
        )
    return Needs(replace(formula, grouped=()), response, parts, levels)


def _with_parentheses(formula: Formula) -> Formula:
    """Read the bare ``y ~ 1 | g`` as ``y ~ (1 | g)``."""
    if not formula.bars or formula.bars[0].left:
        return formula
    groups = parser.as_groups(formula.bars[0])
    if len(formula.bars) > 1 or formula.grouped or formula.terms != ((),):
        raise FormulaError(
            "Put each random term in parentheses, as in y ~ x + (1 | g) or y ~ x + (x | g). "
            f"A mixed model absorbs no factors: for fixed effects add C({term_code(groups[0])})."
        )
    intercept = Formula(None, ((),))
    return replace(formula, bars=(), grouped=tuple(Grouped(intercept, group) for group in groups))


def _part_name(effects: Formula, group: str, correlated: bool = True) -> str:
    return f"({effects.right} {'|' if correlated else '||'} {group})"


def _is_split(part: str, group: str) -> bool:
    """Return whether each column of a part is a term of its own, as ``||`` asks."""
    return part.endswith(f" || {group})")


def label_of(part: str, group: str, names: Sequence[str]) -> str:
    """Return a term of Z as a formula would write it: ``(0 + x | g)`` for x in ``(x || g)``."""
    if not _is_split(part, group):
        return part
    return f"(1 | {group})" if names[0] == "Intercept" else f"(0 + {names[0]} | {group})"


@dataclass(frozen=True, eq=False)
class TermCoding:
    """How a term of Z stands for one of the formula.

    Z has orthogonal columns of one size, so neither the units nor the origin of a variable matter.

    Attributes
    ----------
    part, group : str
        The names of its columns and of its levels in the design.
    names : list of str
        The part's columns that it has: all, or with ``||`` one.
    to_raw : ndarray
        What turns effects on the columns of Z into effects on the formula's.
    aliased : ndarray
        Which of the formula's columns are combinations of the earlier ones.
    """

    part: str
    group: str
    names: list[str]
    to_raw: Array
    aliased: Array

    @property
    def label(self) -> str:
        """The term as a formula would write it."""
        return label_of(self.part, self.group, self.names)


@dataclass(frozen=True, eq=False)
class RandomDesign:
    """Z, with the coding of each term. ``present`` has the codes that occur in each group."""

    structure: Structure
    codings: Sequence[TermCoding]
    present: dict[str, Array]

    @classmethod
    def of(cls, design: Design, squares: float) -> RandomDesign:
        """Build Z so that each of its terms' columns has a given weighted sum of ``squares``."""
        partitions, present = {}, {}
        for group, labels in design.schema.groups.items():
            if not any(part.endswith(f"| {group})") for part in design.parts):
                continue
            codes = design.group(group).astype(np.intp, copy=False)
            present[group], codes = renumbered(codes, len(labels))
            partitions[group] = Partition(codes, len(present[group]))
            if len(present[group]) < 2:
                raise DataError(
                    f"{group} has only one level in the fitted rows, so how its levels vary "
                    "cannot be estimated. Remove its random effects."
                )
        terms, codings = {}, {}
        for part in design.parts:
            group = next(name for name in partitions if part.endswith(f"| {name})"))
            # By their labels, so that (x || g) + (z || g) has one intercept.
            for columns, coding in _terms_of(design.part(part), part, group, squares):
                terms[coding.label] = Term(partitions[group], columns)
                codings[coding.label] = coding
        random = cls(Structure.of(list(terms.values())), list(codings.values()), present)
        random._check_size()
        return random

    def _check_size(self) -> None:
        structure = self.structure
        if structure.dense_size > limits.CROSSED_EFFECTS:
            crossed = " + ".join(self.codings[f].label for f in structure.crossed)
            raise DataError(
                f"{crossed} has {structure.dense_size:,} effects that are crossed with "
                f"{self.codings[structure.nested[0]].group}, and the limit is "
                f"{limits.CROSSED_EFFECTS:,}. If the groups are nested, say so, as in (1 | a/b). "
                "Otherwise drop slopes or levels, or absorb the factors with rf.ols or rf.glm."
            )


def _terms_of(
    design: Design, part: str, group: str, squares: float
) -> list[tuple[Array, TermCoding]]:
    """Return the columns of Z and the coding of a part's one term, or of each that ``||`` makes."""
    names = design.layout.names
    if len(names) > limits.EFFECTS_PER_LEVEL:
        raise DataError(
            f"{part} has {len(names):,} effects for each level, and the limit is "
            f"{limits.EFFECTS_PER_LEVEL}. For a factor f with many levels use (1 | {group}:f)."
        )
    if not _is_split(part, group):
        return [_orthogonalised(design, part, group, squares)]
    terms = []
    for name, column in zip(names, design.dense().T, strict=True):
        size = np.sqrt(design.weights @ column**2 / squares)
        # A column of zeros, such as that of two levels that never meet, has no effect to vary.
        if size:
            coding = TermCoding(part, group, [name], np.array([[1 / size]]), np.array([False]))
            terms.append((column[None] / size, coding))
    return terms or [_orthogonalised(design, part, group, squares)]


def _orthogonalised(
    design: Design, part: str, group: str, squares: float
) -> tuple[Array, TermCoding]:
    names, factors = design.layout.names, factorize(design.shifted())
    if not len(factors.root):
        raise DataError(f"The columns of {part} are 0 in every row. Remove it.")
    root = factors.root * np.sqrt(squares)
    to_raw, aliased = factors.design.basis.to_raw(root), np.zeros(len(names), dtype=bool)
    if factors.null:
        to_raw, aliased[factors.null.columns] = factors.null.zeroed(to_raw), True
    columns = factors.design.collect(lambda block: block.dot(root))
    return columns, TermCoding(part, group, names, to_raw, aliased)


@dataclass(frozen=True, eq=False)
class Identification:
    """What the data can tell of the variances.

    Attributes
    ----------
    count : int
        The number of variance parameters that are identified, which AIC counts.
    unknown : list of ndarray
        For each term, which entries of its Σ in the formula's own columns are not.
    """

    count: int
    unknown: list[Array]


def identify(random: RandomDesign, gram: Blocks, nobs: float | None) -> Identification:
    """Check the entries of each Σ. With the number of rows, check a residual variance too."""
    identity = Parameters.start([term.width for term in random.structure.terms], np.empty(0))
    traces = _traces(identity, gram, nobs)
    # A null vector of the traces is a change of ψ that leaves V as it is. σ² is its last entry.
    sizes = np.sqrt(np.maximum(traces.diagonal(), _SINGULAR * traces.diagonal().max()))
    values, vectors = np.linalg.eigh(traces / sizes / sizes[:, None])
    flat = vectors[:, values < _SINGULAR]
    if np.abs(flat[-1]).max(initial=0) > _UNINVOLVED:
        raise DataError(
            "The random effects cannot be told from the residuals, since they can give each row "
            "a value of its own. Remove the term with the most effects."
        )
    flat = flat / sizes[:, None]
    flat /= np.linalg.norm(flat, axis=0)

    # An entry of Σ, in the formula's own columns, is unknown if any such change moves it.
    unknown = []
    for coding, cov, span in zip(random.codings, identity.covariances, identity.spans, strict=True):
        is_unknown = coding.aliased | coding.aliased[:, None]
        lengths = np.linalg.norm(coding.to_raw, axis=1)
        for direction in flat[span].T:
            change = coding.to_raw @ np.tensordot(direction, cov.directions, 1) @ coding.to_raw.T
            is_unknown |= np.abs(change) > _UNINVOLVED * np.outer(lengths, lengths)
        unknown.append(is_unknown)
    return Identification(identity.size - flat.shape[1], unknown)


def _traces(identity: Parameters, gram: Blocks, nobs: float | None) -> Array:
    """Return the matrix of the tr(VᵢVⱼ). Its last row is for σ², whose Vᵢ is the identity.

    With Vᵢ = Z Eᵢ Z', the trace is the sum of tr(Eᵢ A Eⱼ A') over the cells A of Z'WZ.
    """
    spans = identity.spans
    entries = [cov.directions.reshape(len(cov.directions), -1) for cov in identity.covariances]
    traces = np.zeros((identity.size + 1, identity.size + 1))
    for (f, g), block in gram.items():
        cells, (left, right) = block.reshape(-1, block.shape[2]), block.shape[:2]
        # The sum of the Kronecker products A ⊗ A.
        kronecker = (cells @ cells.T).reshape(left, right, left, right).swapaxes(1, 2)
        traces[spans[f], spans[g]] = entries[f] @ kronecker.reshape(left**2, -1) @ entries[g].T
        traces[spans[g], spans[f]] = traces[spans[f], spans[g]].T
        if f == g and nobs is not None:
            traces[-1, spans[f]] = traces[spans[f], -1] = entries[f] @ block.sum(axis=2).ravel()
    traces[-1, -1] = nobs or 1.0
    return traces


def check_not_fixed(random: RandomDesign, gram: Blocks, sums: Effects) -> None:
    """Raise if X spans some effect of every level. ``sums`` is Z'WX, where X'WX = I."""
    for f, (coding, batch) in enumerate(zip(random.codings, sums, strict=True)):
        if batch.shape[1] < 2:
            continue
        total = gram[f, f].sum(axis=2)
        if np.linalg.eigvalsh(total - outer(batch, batch))[0] < _SINGULAR * total[0, 0]:
            raise DataError(
                f"The fixed effects already give each level of {coding.group} its own "
                f"coefficient, which leaves nothing to estimate the variance in {coding.label} "
                "from. Keep either the fixed term or the random one."
            )


def check_outcomes_vary(random: RandomDesign, response: Array) -> None:
    """Raise if some term's intercepts can predict every binary outcome.

    The likelihood then rises for ever with their variance, or with one row in each level is flat.
    Laplace's approximation has a maximum all the same, which means nothing.
    """
    if ((response > 0) & (response < 1)).any():
        return
    for term, coding in zip(random.structure.terms, random.codings, strict=True):
        if "Intercept" not in coding.names:
            continue
        if np.array_equal(term.levels.expand(response[term.levels.examples]), response):
            raise SeparationError(
                f"The response is all 0 or all 1 within each level of {coding.group}, so the "
                f"variance in {coding.label} has no finite estimate. Remove the term, and keep one "
                "row of each level or cluster the errors."
            )
