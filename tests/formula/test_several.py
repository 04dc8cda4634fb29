"""fixest's several estimations."""

import pytest
import statsmodels.formula.api as smf

import regformula as rf
from regformula.formula.several import several


@pytest.mark.parametrize(
    ("text", "formulas"),
    [
        ("y ~ x + sw(a, b + c)", "y ~ x + a; y ~ x + b + c"),
        ("y ~ x + csw0(a, b) - 1", "y ~ x - 1; y ~ x + a - 1; y ~ x + a + b - 1"),
        ("y ~ sw0(a) + x", "y ~ x; y ~ a + x"),
        ("y ~ sw0(a) + sw0(b)", "y ~ 1; y ~ b; y ~ a; y ~ a + b"),
        ("y ~ g * csw(a, poly(b, 2))", "y ~ g * a; y ~ g * (a + poly(b, 2))"),
        ("c(u, log(v)) ~ x", "u ~ x; log(v) ~ x"),
        ("c(u, v) ~ x | sw0(f^g)", "u ~ x | 1; v ~ x | 1; u ~ x | f^g; v ~ x | f^g"),
        ("y ~ x | d ~ sw(a, b)", "y ~ x | d ~ a; y ~ x | d ~ b"),
        ("y ~ sw + `sw(a)` + ns(x, knots=c(1, 2))", ""),
    ],
)
def test_the_formulas(text, formulas):
    assert "; ".join(several(text)) == formulas


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ sw(x, )", "missing"),
        ("y ~ x * sw0(z)", "must be added"),
        ("c(y, z) ~ .", "others' columns"),
        ("c(y, z) / 2 ~ x", "whole left side"),
        ("y ~ " + " + ".join(["sw(x, z)"] * 40), "limit"),
    ],
)
def test_refusals(panel, text, message):
    with pytest.raises(rf.FormulaError, match=message):
        rf.ols(text, panel)


def test_each_fit_has_its_own_rows_and_goes_into_compare(panel):
    data = panel.assign(v=panel.y**2, z=panel.z.where(panel.index > 9))
    fits = rf.ols("c(y, v) ~ x + csw0(z)", data).fit(cov_type="HC1")
    assert list(fits) == ["y ~ x", "y ~ x + z", "v ~ x", "v ~ x + z"]
    for formula, res in fits.items():
        expected = smf.ols(formula, data).fit(cov_type="HC1")
        assert list(res.bse) == pytest.approx(list(expected.bse))
    table = rf.compare(fits).tables[0]
    assert list(table.columns) == ["(1)", "(2)", "(3)", "(4)"]
    assert list(table.loc["N"]) == ["1500", str(data.z.count())] * 2
    assert fits.tidy().loc["v ~ x", "estimate"]["x"] == fits["v ~ x"].params["x"]
