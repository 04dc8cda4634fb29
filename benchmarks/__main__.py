"""Run the benchmarks: python benchmarks [SUITE]... [--write]."""

import argparse
import importlib
import sys
import time
import warnings

from measure import Options

SUITES = [
    "fits",
    "econometrics",
    "policy",
    "categories",
    "survival",
    "mixed",
    "repeated",
    "additive",
    "penalized",
    "nonlinear",
    "imputation",
    "studies",
    "methods",
    "scaling",
    "costs",
    "streams",
    "startup",
    "accuracy",
    "calibration",
]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", help=f"some of {', '.join(SUITES)}; by default all")
parser.add_argument(
    "--match",
    nargs="*",
    action="append",
    default=[],
    help="only rows whose title has all these; repeat it for more rows",
)
parser.add_argument("--peers", nargs="*", help="only these peers")
parser.add_argument("--shrink", type=int, default=1, help="divide the large sizes by this")
parser.add_argument("--write", action="store_true", help="rewrite the tables in docs/")
args = parser.parse_args()
if unknown := [suite for suite in args.suites if suite not in SUITES]:
    parser.error(f"there is no suite {unknown[0]!r}")
# Calibration rewrites only the rows that it ran.
is_partial = args.match and args.suites != ["calibration"]
if args.write and (is_partial or args.peers is not None or args.shrink != 1):
    parser.error("--write needs whole suites")
options = Options(args.match, args.peers, args.shrink, args.write)
# The peers warn of rank and convergence, and statsmodels resets the filters when it is imported.
warnings.showwarning = lambda *args, **kwargs: None
# patsy recurses for each term of a formula.
sys.setrecursionlimit(10_000)
for suite in args.suites or SUITES:
    start = time.perf_counter()
    importlib.import_module(suite).run(options)
    print(f"The suite {suite} took {time.perf_counter() - start:.0f} s.\n", flush=True)
if options.disagreements:
    sys.exit("These answers differ:\n" + "\n".join(options.disagreements))
