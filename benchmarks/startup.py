"""Time a script that imports the package and fits once."""

import os
import subprocess
import sys
from functools import partial

from measure import duration, in_turns, publish

FIRST_FIT = """
import {} as api, pandas as pd
data = pd.DataFrame(dict(y=[1, 3, 2, 5, 4], x=[1, 2, 3, 4, 7], g=list("ababa")))
api.ols("y ~ x + g", data).fit().bse
"""
SCRIPTS = [
    FIRST_FIT.format("regformula"),
    "import pandas, scipy.linalg, scipy.special",
    FIRST_FIT.format("statsmodels.formula.api"),
]


def run(options):
    if not options.wants("import and one fit"):
        return
    # The first run, which is not counted, caches the bytecode.
    start = partial(subprocess.check_call, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""})
    calls = [partial(start, [sys.executable, "-c", code]) for code in SCRIPTS]
    ours, bare, theirs = in_turns(*calls)
    text = (
        f"Starting Python, importing and fitting once takes {duration(ours)}. That is "
        f"{ours / bare:.2f}× the time to import pandas and SciPy's `linalg` and `special`, and "
        f"{theirs / ours:.2f}× quicker than with statsmodels."
    )
    print(text)
    if options.write:
        publish("speed.md", "start", text)
