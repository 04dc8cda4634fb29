"""Blocks that hold whole groups."""

import numpy as np
import pandas as pd

import regformula as rf
from regformula.design.groups import WholeGroups


def test_each_group_comes_whole_and_in_order():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"g": rng.integers(9000, size=60_000), "t": rng.permutation(60_000)})
    rows["y"] = rng.normal(size=len(rows))
    rows.loc[::7, "y"] = np.nan
    complete, found = rows.dropna(), []

    def last_less_first(block, numbers):
        y = block.response.reshape(numbers.shape)
        return np.sum((y[:, -1] - y[:, 0]) ** 3)

    class Estimator:
        def needs(self, formula):
            return rf.Needs(formula, groups={"id": "g"}, columns={"time": "t"})

        def fit(self, design):
            groups = WholeGroups.of(design.group("id"), design.column("time"))
            found.append(groups.reduce(design, last_less_first))
            return rf.Estimate([0.0], [[1.0]], 1)

    rf.model("y ~ 1", rows, Estimator()).fit()
    by_group = complete.sort_values("t").groupby("g")["y"]
    np.testing.assert_allclose(found, ((by_group.last() - by_group.first()) ** 3).sum())
