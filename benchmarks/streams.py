"""Time and peak memory of fits from files, and the time to a first fit; each in a new process."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from measure import duration, publish, table

NAMES = [f"x{i}" for i in range(9)]
ROWS_IN_FILE = 10_000_000
CHILD = """
import pathlib, sys, time, pandas as pd, pyarrow.parquet as pq, regformula as rf
path, seconds = sys.argv[1], []
def files():
    return (pq.ParquetFile(name, pre_buffer=False) for name in pathlib.Path(path).iterdir())
for _ in range(3):
    start = time.perf_counter()
    {}
    seconds.append(time.perf_counter() - start)
print(sorted(seconds)[1], open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
FIT = f"assert abs(rf.ols('y ~ {' + '.join(NAMES)}', path).fit().params['x1'] - 1) < 0.01"
READS = [
    "sum(len(batch) for f in files() for batch in f.iter_batches(2**17))",
    "sum(len(f.read_row_group(i)) for f in files() for i in range(f.num_row_groups))",
]
LOAD = "sum(len(pq.read_table(name)) for name in pathlib.Path(path).iterdir())"
USED = ["y", *NAMES[:5]]
POISSON = f"str(rf.poisson('y ~ {' + '.join(USED[1:])}', {{}}).fit(cov_type='HC1').summary2())"
READ_CSV = f"pd.concat(pd.read_csv(f, usecols={USED}) for f in pathlib.Path(path).iterdir())"


def write_files(folder, files, rows):
    """Fill a folder with links to one file, which spares the disk and the page cache."""
    path, random, size = Path(folder, "0.parquet"), np.random.default_rng(0), rows // 10
    schema = pa.schema([(name, pa.float64()) for name in [*NAMES, "y"]])
    with pq.ParquetWriter(path, schema) as writer:
        for _ in range(10):
            x = random.normal(size=(9, size))
            writer.write_table(
                pa.table([*x, x.sum(axis=0) + random.normal(size=size)], schema=schema)
            )
    for i in range(1, files):
        Path(folder, f"{i}.parquet").hardlink_to(path)


def write_text_files(folder, files, rows):
    random = np.random.default_rng(0)
    for i in range(files):
        frame = pd.DataFrame(random.normal(size=(rows, len(NAMES))), columns=NAMES)
        frame["y"] = random.poisson(np.exp(0.2 * frame[USED[1:]].sum(axis=1)))
        pyarrow.csv.write_csv(pa.table(frame), Path(folder, f"{i}.csv"))


def text_table(options):
    """Compare a Poisson summary with HC1 errors from the path, and after pd.read_csv."""
    rows = []
    long, many = options.size(1_000_000), options.size(200_000) // 200
    # The number of files, and the rows in each.
    cases = {f"CSV file, {long:,} rows": (1, long), f"{many:,} CSV files of 200 rows": (many, 200)}
    for case, shape in cases.items():
        if options.wants(case):
            with tempfile.TemporaryDirectory() as folder:
                write_text_files(folder, *shape)
                ours, memory = child(POISSON.format("path"), folder)
                by_pandas = child(POISSON.format(READ_CSV), folder)[0]
            ratio = f"{ours / by_pandas:.2f}×"
            rows.append([case, duration(ours), duration(by_pandas), ratio, f"{memory:.0f}"])
    return table(["Source", "From the path", "pd.read_csv, then fit", "Ratio", "Peak MB"], rows)


def child(statement, path):
    output = subprocess.check_output([sys.executable, "-c", CHILD.format(statement), path])
    seconds, kilobytes = map(float, output.split())
    return seconds, kilobytes / 1000


def run(options):
    rows, in_file = [], options.size(ROWS_IN_FILE)
    for files in (1, 10):
        size = files * in_file
        if options.wants(f"{size:,} rows"):
            with tempfile.TemporaryDirectory() as folder:
                write_files(folder, files, in_file)
                reading = min(child(statement, folder)[0] for statement in READS)
                loading = child(LOAD, folder)[0]
                seconds, memory = child(FIT, folder)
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
    text += "\n\n" + text_table(options)
    print(text)
    if options.write:
        publish("speed.md", "streams", text)
