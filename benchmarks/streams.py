"""Time and peak memory of OLS from Parquet, and the time to a first fit; each in a new process."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measure import duration, publish, table

NAMES = [f"x{i}" for i in range(9)]
CHILD = """
import resource, sys, time, pyarrow.parquet as pq, regformula as rf
path, seconds = sys.argv[1], []
for _ in range(3):
    start = time.perf_counter()
    {}
    seconds.append(time.perf_counter() - start)
print(sorted(seconds)[1], open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
FIT = f"assert abs(rf.ols('y ~ {' + '.join(NAMES)}', path).fit().params['x1'] - 1) < 0.01"
READS = [
    "for batch in pq.ParquetFile(path, pre_buffer=False).iter_batches(2**17): pass",
    "f = pq.ParquetFile(path); [f.read_row_group(i) and None for i in range(f.num_row_groups)]",
]
FIRST_FIT = """
import {} as api, pandas as pd
data = pd.DataFrame(dict(y=[1, 3, 2, 5, 4], x=[1, 2, 3, 4, 7], g=list("ababa")))
api.ols("y ~ x + g", data).fit().bse
"""


def write_file(path, rows):
    random, size = np.random.default_rng(0), 1_000_000
    schema = pa.schema([(name, pa.float64()) for name in [*NAMES, "y"]])
    with pq.ParquetWriter(path, schema) as writer:
        for _ in range(rows // size):
            x = random.normal(size=(9, size))
            writer.write_table(
                pa.table([*x, x.sum(axis=0) + random.normal(size=size)], schema=schema)
            )


def child(statement, path):
    output = subprocess.check_output([sys.executable, "-c", CHILD.format(statement), path])
    seconds, kilobytes = map(float, output.split())
    return seconds, kilobytes / 1000


def first_fit(module):
    # The first run, which is not counted, caches the bytecode.
    caching = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", FIRST_FIT.format(module)], check=True, env=caching)
    return time.perf_counter() - start


def run(match, only, write):
    rows = []
    for size in (10_000_000, 100_000_000):
        if all(word in f"{size:,} rows" for word in match):
            with tempfile.TemporaryDirectory() as folder:
                write_file(path := Path(folder, "data.parquet"), size)
                reading = min(child(statement, path)[0] for statement in READS)
                loading = child("pq.read_table(path)", path)[0]
                seconds, memory = child(FIT, path)
            rows.append(
                [
                    f"{size:,}",
                    duration(seconds),
                    duration(reading),
                    f"{seconds / reading:.2f}×",
                    duration(loading),
                    f"{seconds / loading:.2f}×",
                    f"{memory:.0f}",
                ]
            )
    text = table(
        ["Rows", "Fit", "Reading in batches", "Ratio", "pq.read_table", "Ratio", "Peak MB"], rows
    )
    pairs = [(first_fit("regformula"), first_fit("statsmodels.formula.api")) for _ in range(8)]
    ours, theirs = map(statistics.median, zip(*pairs[1:], strict=True))
    start = (
        f"Starting Python, importing and fitting once takes {duration(ours)}, which is "
        f"{theirs / ours:.2f}× quicker than with statsmodels."
    )
    print(text, start, sep="\n")
    if write:
        publish("speed.md", "streams", text)
        publish("speed.md", "start", start)
