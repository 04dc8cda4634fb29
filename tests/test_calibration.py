"""A seeded sample of the cells in docs/accuracy.md, and the machinery that measures them."""

from dataclasses import replace

import calibration
import measure
import pytest
from calibration.designs import SMALL
from calibration.model import Row
from calibration.simulation import FLOOR, simulate
from calibration.topics.linear import OLS

import regformula as rf

ROWS = calibration.all_rows()
# In each of these, the textbook's interval covers too little.
SAMPLE = {
    "clusters: ols, 3 of 39 clusters treated": "Coefficients",
    "counts: negativebinomial, 50 rows": "Coefficients",
    "glm: logit, 3% events, 300 rows": "Means",
    "labels: mnlogit, A level with 5 of 200 rows": "Predictions",
    "labels: ordinal, A level with 5 of 200 rows": "Slopes",
    "labels: ordinal, 50 rows": "Means",
    "linear: iv, 5 instruments, F near 3, 300 rows": "Coefficients",
    "quantiles: quantreg, q = 0.5, unequal spread, 300 rows": "Coefficients",
    "survival: coxph, 50 rows": "Predictions",
    "weights: logit, 300 rows, weights near 1,000": "Coefficients",
}


def coverage(row, method):
    return simulate(row, with_peer=False, methods=[method])[1][method]


@pytest.mark.parametrize(("title", "method"), SAMPLE.items())
def test_intervals_cover(title, method):
    assert coverage(ROWS[title], method).share >= FLOOR


def test_intervals_that_are_too_short_are_found():
    # The rows of a cluster are correlated, and the fit is not told.
    design = replace(SMALL, sizes=10, correlation=0.5)
    assert coverage(Row(OLS, design), "Coefficients").fails


def test_refusals_are_counted_apart():
    def refuse(formula, data):
        raise rf.DataError("No fit.")

    found = coverage(Row(replace(OLS, function=refuse), SMALL), "Slopes")
    assert (found.share, found.unanswered, found.fails) == (None, 1, False)


def test_the_table_has_every_row():
    published = measure.published_rows(calibration.PAGE, calibration.MARKER)
    assert [tuple(line[:2]) for line in published] == [row.key for row in ROWS.values()]


def test_a_partial_run_rewrites_only_its_rows(tmp_path, monkeypatch):
    before = measure.published_rows(calibration.PAGE, calibration.MARKER)
    stale = [[*line[:2], "0", *line[3:]] for line in before]
    (tmp_path / calibration.PAGE).write_text("<!-- calibration --><!-- /calibration -->")
    monkeypatch.setattr(measure, "DOCS", tmp_path)
    measure.publish(calibration.PAGE, calibration.MARKER, measure.table(before[0], stale))
    calibration.run(measure.Options([["ols, absorbed groups"]], None, 1, write=True))
    after = measure.published_rows(calibration.PAGE, calibration.MARKER)
    changed = [new[0] for old, new in zip(stale, after, strict=True) if old != new]
    assert changed == ["ols, absorbed groups"]
