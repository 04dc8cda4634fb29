"""Fits in several threads and processes at once."""

from concurrent.futures import ThreadPoolExecutor

import joblib
import pandas as pd
import threadpoolctl

import regformula as rf


def errors(data, formula):
    return rf.logit(formula, data).fit(cov_type="HC1").bse.tolist()


def test_threads_and_processes_agree_and_blas_is_restored(panel):
    data, formulas = pd.concat([panel] * 60), ["b ~ x + g", "b ~ z * product"] * 3
    before = threadpoolctl.threadpool_info()
    expected = [errors(data, formula) for formula in formulas]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(errors, [data] * 6, formulas)) == expected
    assert joblib.Parallel(2)(joblib.delayed(errors)(data, f) for f in formulas) == expected
    assert threadpoolctl.threadpool_info()[: len(before)] == before
