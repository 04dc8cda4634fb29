"""Absorbed factors, against fixest and against dummies."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import R, close

import regformula as rf
from regformula.interface.model import fit_of
from regformula.numerics.absorbed import projection
from regformula.numerics.linear_algebra import is_positive_definite


@pytest.mark.filterwarnings("ignore:The two-way")
@pytest.mark.parametrize(
    "case", R["absorbed"], ids=lambda case: f"{case['formula']}-{case['weighted']}"
)
def test_matches_fixest(panel, case):
    model = rf.ols(case["formula"], panel, weights="w" if case["weighted"] else None)
    res = model.fit()
    for name in ("params", "nobs", "rsquared", "rsquared_within"):
        close(getattr(res, name), case[name], 1e-8)
    close(res.fittedvalues[:6], case["fitted"], 1e-7)
    # Each state is a connected set with an overlap of its own, where fixest counts one in all.
    if case["formula"].endswith("firm + state^year"):
        assert res.df_resid == case["df_resid"] + panel.state.nunique() - 1
        return
    close([res.df_resid, res.rsquared_adj], [case["df_resid"], case["rsquared_adj"]], 1e-8)
    for name, expected in case["errors"].items():
        options = {"iid": {}, "HC1": {"cov_type": "HC1"}}.get(name, {"cluster": name})
        res = model.fit(**options)
        if "+" in name and not is_positive_definite(fit_of(res).covariance.matrix):
            continue  # fixest's repair depends on the units; test_singular.py checks ours.
        close(res.bse, expected["bse"], 1e-7)
        close(res.pvalues, expected["pvalues"], 1e-5)
        assert res.validate().ok


def test_effects_and_predictions(panel):
    res = rf.ols("y ~ x + g | firm + state:year", panel).fit()
    used, effects = panel.loc[res.resid.index], res.fixed_effects
    by_hand = rf.design_matrix("x + g", used).iloc[:, 1:] @ res.params + used.firm.map(
        effects["firm"]
    )
    close(
        by_hand + effects["state:year"][list(zip(used.state, used.year, strict=True))].to_numpy(),
        res.fittedvalues,
        atol=1e-9,
    )
    close(res.predict(used[::-1]), res.fittedvalues[::-1], atol=1e-9)
    close(res.slopes("x")["std_error"], [res.bse["x"]])
    close(res.slopes("g")["estimate"], res.params[1:])
    with pytest.warns(rf.RegressionWarning, match="connect"):
        assert res.predict(used[:1].assign(state=(used.state.iloc[0] + 1) % 25)).isna().all()


def test_an_absorbed_regressor_is_aliased(panel):
    with pytest.warns(rf.RegressionWarning, match="age is absorbed"):
        res = rf.ols(
            "y ~ age + x | firm + year", panel.assign(age=panel.year - np.sqrt(panel.firm))
        ).fit()
    close(res.params, [np.nan, smf.ols("y ~ x + C(firm) + C(year)", panel).fit().params["x"]])


def chain(firms):
    """Each firm is linked to the next by a single worker."""
    worker = np.repeat(np.arange(3 * firms), 4)
    firm = np.minimum(worker // 3 + (np.arange(len(worker)) % 12 == 0), firms - 1)
    random = np.random.default_rng(0)
    x = random.normal(size=len(worker)) + firm / 10
    return pd.DataFrame(
        {
            "worker": worker,
            "firm": firm,
            "x": x,
            "y": x + np.sqrt(firm) + random.normal(size=len(x)),
        }
    )


@pytest.mark.parametrize("firms", [100, 3000])
def test_a_badly_connected_panel(firms):
    data = chain(firms)
    # The links form a tree, so each mover's two spells are fitted separately.
    spell = data.groupby(["worker", "firm"])
    x, y = (data[name] - spell[name].transform("mean") for name in "xy")
    close(rf.ols("y ~ x | worker + firm", data).fit().params, [x @ y / (x @ x)])


def test_no_convergence_raises(monkeypatch):
    monkeypatch.setattr(projection, "_MOST_ENTRIES", 0)
    with pytest.raises(rf.ConvergenceError, match="weakly connected"):
        rf.ols("y ~ x | worker + firm", chain(300)).fit()


def test_where_absorbing_is_not_supported(panel):
    with pytest.raises(rf.FormulaError, match=r"not supported here.*C\(firm\)"):
        rf.quantreg("y ~ x | firm", panel)
    with pytest.raises(rf.Error, match="HC3 is not available"):
        rf.ols("y ~ x | firm", panel).fit(cov_type="HC3")
