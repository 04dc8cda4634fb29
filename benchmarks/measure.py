"""Timing, memory and the writing of tables into the docs."""

import re
import statistics
import time
import tracemalloc
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def timed(call, budget=1.0):
    """Return a call's median seconds and its value. A short first call only warms up."""
    seconds = []
    # BLAS threads of the call before keep spinning for a moment.
    time.sleep(0.2)
    # A peer's first call may spend seconds on imports, so even a slow one is repeated.
    least = {0: 15, 1: 15, 2: 4, 3: 4}
    while len(seconds) < 2000 and sum(seconds) < max(budget, least.get(len(seconds), 0)):
        start = time.perf_counter()
        value = call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:] or seconds), value


def peak_megabytes(call):
    """Return the most memory that Python and NumPy hold during a call, beyond what they held."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def ratio(value):
    if value == float("inf"):
        return "fails"
    return f"{value:.0f}×" if value >= 20 else f"{value:.1f}×"


def table(header, rows):
    lines = [header, [":--"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish(page, name, text):
    """Replace what stands between a page's two markers of that name."""
    path, marks = DOCS / page, (f"<!-- {name} -->", f"<!-- /{name} -->")
    new = re.sub(
        ".*".join(marks), lambda _: f"\n\n{text}\n\n".join(marks), path.read_text(), flags=re.S
    )
    path.write_text(new)
