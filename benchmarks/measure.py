"""Timing, memory and the writing of tables into the docs."""

import gc
import statistics
import time
import timeit
import tracemalloc
from dataclasses import dataclass, field
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
# A call is repeated for BUDGET seconds, and at least three times unless it takes over SLOW.
BUDGET, SLOW = 0.3, 1.0
# --shrink takes no size below this many rows.
_SMALL = 10_000


@dataclass
class Options:
    """What the command line asked for, and the answers that were found to differ."""

    match: list[list[str]]
    peers: list[str] | None
    shrink: int
    write: bool
    disagreements: list[str] = field(default_factory=list)

    def wants(self, title):
        return not self.match or any(all(w in title for w in words) for words in self.match)

    def size(self, rows):
        return max(rows // self.shrink, min(rows, _SMALL))

    def disagree(self, title, peer, ours, theirs):
        """Note a difference, and return the cell that stands in place of the ratio."""
        self.disagreements.append(f"{title}: {ours} here, {theirs} in {peer}")
        return "differs"


def timed(call, prepare=tuple):
    """Return a call's median seconds and its value. A quick first call only warms up.

    ``prepare`` returns the arguments afresh for each call, and is not timed.
    """
    # BLAS threads of the call before keep spinning for a moment.
    time.sleep(0.1)
    seconds, begun = [], time.perf_counter()
    while len(seconds) < 3 or time.perf_counter() - begun < BUDGET:
        arguments = prepare()
        start = time.perf_counter()
        value = call(*arguments)
        seconds.append(time.perf_counter() - start)
        if seconds[-1] > SLOW:
            return seconds[-1], value
    return statistics.median(seconds[1:]), value


def in_turns(*calls):
    """Return each call's median seconds, when the others have run since it last did.

    Repeated alone, a small fit stays in the processor's cache, as it never does in real use.
    """
    rounds, begun = [], time.perf_counter()
    while len(rounds) < 6 or time.perf_counter() - begun < len(calls) * BUDGET:
        rounds.append([timeit.timeit(call, gc.enable, number=1) for call in calls])
    return [statistics.median(seconds) for seconds in zip(*rounds[1:], strict=True)]


def peak_megabytes(call):
    """Return the most memory that Python and NumPy hold during a call, beyond what they held."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def duration(seconds):
    return f"{seconds:.2f} s" if round(seconds, 3) >= 1 else f"{seconds * 1000:.3g} ms"


def ratio(value):
    return f"{value:.0f}×" if value >= 20 else f"{value:.1f}×"


def table(header, rows, labels=1):
    lines = [header, [":--"] * labels + ["--:"] * (len(header) - labels), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def show(cells):
    """Print a row as soon as it is measured, and return it."""
    print(*cells, sep=" | ", flush=True)
    return cells


def publish(page, name, text):
    """Replace what stands between a page's two markers of that name."""
    path, opening, closing = DOCS / page, f"<!-- {name} -->", f"<!-- /{name} -->"
    before, rest = path.read_text(encoding="utf-8").split(opening)
    after = rest.split(closing)[1]
    path.write_text(f"{before}{opening}\n\n{text}\n\n{closing}{after}", encoding="utf-8")


def published_rows(page, name):
    """Return the cells of each row of the table between a page's two markers of that name."""
    text = (DOCS / page).read_text(encoding="utf-8")
    lines = text.split(f"<!-- {name} -->")[1].split(f"<!-- /{name} -->")[0].strip().splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]
