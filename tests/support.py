"""Assertions and expected values that several test files share."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np

R = json.loads((Path(__file__).parent / "reference" / "r.json").read_text())


def close(actual, expected, rtol=1e-9, atol=0.0):
    expected = np.array(expected, dtype=float)
    np.testing.assert_allclose(np.asarray(actual, dtype=float), expected, rtol=rtol, atol=atol)


def exact_least_squares(columns, y, weights=None):
    """Return coefficients, standard errors and fitted values by rational arithmetic."""
    columns = [[Fraction(v) for v in column] for column in columns]
    y = [Fraction(v) for v in y]
    w = [Fraction(v) for v in (np.ones(len(y)) if weights is None else weights)]
    p = len(columns)

    def inner(a, b):
        return sum(map(lambda u, v, weight: u * v * weight, a, b, w))

    rows = [
        [*(inner(a, b) for b in columns), inner(a, y), *(Fraction(i == j) for j in range(p))]
        for i, a in enumerate(columns)
    ]
    for i in range(p):
        rows[i] = [v / rows[i][i] for v in rows[i]]
        for j in set(range(p)) - {i}:
            rows[j] = [a - rows[j][i] * b for a, b in zip(rows[j], rows[i], strict=True)]
    beta = [row[p] for row in rows]
    fitted = [
        sum(b * column[i] for b, column in zip(beta, columns, strict=True)) for i in range(len(y))
    ]
    residuals = [a - b for a, b in zip(y, fitted, strict=True)]
    scale = inner(residuals, residuals) / (len(y) - p)
    errors = [float(scale * rows[i][p + 1 + i]) ** 0.5 for i in range(p)]
    return np.array(beta, float), np.array(errors), np.array(fitted, float)


def reference(topic):
    """Return the values that tests/reference/TOPIC.R stored."""
    return json.loads((Path(__file__).parent / "reference" / f"{topic}.json").read_text())


# R's fits to samples.small().
SMALL = reference("small")


def repeated(frame, column):
    """Return each row as many times as a column says."""
    return frame.loc[frame.index.repeat(frame[column])].reset_index(drop=True)
