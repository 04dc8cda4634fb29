"""Newton's method on a deviance, with step halving.

With the score g and the information H, which are minus half the deviance's first derivative and
half its second, the step is H⁻¹g. The *decrement* g'H⁻¹g is the fall in deviance that it promises
(Boyd and Vandenberghe 2004, "Convex Optimization", section 9.5).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from regformula.data.values import Array

_HALVINGS = 50
# Each term of a linear predictor is rounded, by the square root of this share at worst.
ROUNDING_OF_DECREMENT = 1e-27
# Below these shares of one row's deviance and of the whole, rounding may hide a fall in it.
_CLOSE, _CLOSE_IN_ALL = 1e-5, 1e-11
# For `minimise`: its steps, and the decrements at which it stops or, failing that, is content.
_MOST_STEPS, _EXACT, _CONTENT = 500, 1e-14, 1e-10


@dataclass(frozen=True, eq=False)
class Point:
    """The objective at some coefficients.

    Attributes
    ----------
    information : ndarray
        Half the deviance's second derivative, or a stand-in for it; ``root`` is its inverse root.
    """

    coef: Array
    deviance: float
    score: Array
    information: Array
    root: Array

    @property
    def step(self) -> Array:
        """Newton's step."""
        return np.asarray(self.root @ (self.score @ self.root))

    @property
    def decrement(self) -> float:
        """By how much that step should lower the deviance."""
        effects = self.score @ self.root
        return float(effects @ effects)

    @property
    def rounding(self) -> float:
        """The decrement that rounding error alone may cause."""
        return float(ROUNDING_OF_DECREMENT * (self.information.diagonal() @ self.coef**2))


Objective = Callable[[Array], Point | None]


def descend(objective: Objective, point: Point, unit: Callable[[Point], float]) -> Iterator[Point]:
    """Yield ever better points. ``unit`` gives the size of one row's share of the deviance."""
    while True:
        yield point
        step = point.step
        is_close = point.decrement < _CLOSE * unit(point) + _CLOSE_IN_ALL * abs(point.deviance)
        for _ in range(_HALVINGS):
            trial = objective(point.coef + step)
            if trial is not None and (
                trial.deviance < point.deviance or (is_close and trial.decrement < point.decrement)
            ):
                break
            step = step / 2
        else:
            return
        point = trial


def has_converged(point: Point, unit: float, tolerance: float) -> bool:
    """Return whether the next step is negligible, or no more than rounding error."""
    return bool(point.decrement <= tolerance * unit + point.rounding)


def minimise(objective: Objective, point: Point, unit: float) -> Point | None:
    """Return an optimum whose deviance is exact to rounding, or None if there is none in reach."""
    for _, last in zip(range(_MOST_STEPS), descend(objective, point, lambda _: unit), strict=False):
        if has_converged(last, unit, _EXACT):
            return last
    return last if last.decrement < _CONTENT * unit else None
