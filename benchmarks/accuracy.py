"""Correct digits on NIST's regression sets: the fewest over all coefficients and errors."""

import json
import math
import os
import subprocess
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyfixest as pf
import statsmodels.formula.api as smf
from contests import RSCRIPT
from measure import publish, table

import regformula as rf

R_CODE = """
args <- commandArgs(TRUE); d <- read.csv(args[2]); f <- as.formula(args[1])
pair <- function(m) c(coef(m), sqrt(diag(vcov(m))))
fits <- list(pair(lm(f, d)), tryCatch(pair(fixest::feols(f, d, "iid")), error = function(e) NA))
cat(jsonlite::toJSON(lapply(fits, function(v) sprintf("%.17g", v))))
"""


def digits(values, certified):
    if len(values) != len(certified) or not all(map(math.isfinite, values)):
        return 0.0
    errors = [abs(Decimal(v) - c) / (abs(c) or 1) for v, c in zip(values, certified, strict=True)]
    return min(15.0, max(0.0, -math.log10(max(errors) or 1e-99)))


def estimates(formula, path):
    data = pd.read_csv(path, float_precision="round_trip")
    found = [[*fit.params, *fit.bse] for fit in (api.ols(formula, data).fit() for api in (rf, smf))]
    try:
        fit = pf.feols(formula, data, vcov="iid")
        found.append([*fit.coef(), *fit.se()])
    except (ValueError, ArithmeticError):
        found.append([])
    if RSCRIPT:
        output = subprocess.run(
            [RSCRIPT, "-e", R_CODE, formula, path], capture_output=True, check=True
        )
        found += [[float(v.replace("NA", "nan")) for v in fit] for fit in json.loads(output.stdout)]
    return found


def run(options):
    if not (folder := os.environ.get("REGFORMULA_REFERENCE_DATA")):
        print("Skipped: set REGFORMULA_REFERENCE_DATA to the folder that holds nist/.")
        return
    rows = []
    for name, case in json.loads(Path(folder, "nist", "certified.json").read_text()).items():
        if case["kind"] == "lls" and options.wants(name):
            certified = list(map(Decimal, case["params"] + case["bse"]))
            fits = estimates(case["formula"], Path(folder, "nist", f"{name}.csv"))
            rows.append([name, *(f"{digits(values, certified):.1f}" for values in fits)])
    text = table(
        ["Set", "regformula", "statsmodels", "pyfixest", *["lm", "fixest"] * bool(RSCRIPT)], rows
    )
    print(text)
    if options.write:
        publish("accuracy.md", "nist", text)
