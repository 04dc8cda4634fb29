"""Run the benchmarks: python benchmarks [SUITE]... [--write]."""

import argparse
import importlib
import sys
import warnings

SUITES = ["fits", "methods", "streams", "categories", "survival", "mixed", "accuracy"]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", help=f"some of {', '.join(SUITES)}; by default all")
parser.add_argument("--match", nargs="*", default=[], help="only rows whose title has all these")
parser.add_argument("--peers", nargs="*", help="only these peers")
parser.add_argument("--write", action="store_true", help="rewrite the tables in docs/")
args = parser.parse_args()
if args.write and (args.match or args.peers):
    parser.error("--write needs whole suites")
# The peers warn of rank and convergence, and statsmodels resets the filters when it is imported.
warnings.showwarning = lambda *args, **kwargs: None
# patsy recurses for each term of a formula.
sys.setrecursionlimit(10_000)
for suite in args.suites or SUITES:
    importlib.import_module(suite).run(args.match, args.peers, args.write)
