"""How often 95% intervals cover the truth, in data that are drawn from each model's assumptions.

To add a model, declare a `Model` in a file of ``topics/`` and list its rows in that file's ROWS.
``python benchmarks calibration --match NAME --write`` then adds them to docs/accuracy.md.
"""

import importlib
import pkgutil

from measure import publish, published_rows, table

from calibration import topics
from calibration.questions import METHODS
from calibration.simulation import FLOOR, simulate

PAGE, MARKER = "accuracy.md", "calibration"
# A smaller share of NaN is not shown, since it would be rounded to 0%.
_LEAST_SHOWN = 0.005


def all_rows():
    """Return every row, by a title that has its topic, model and design."""
    return {
        f"{topic.name}: {row.model.name}, {row.design.name}": row
        for topic in pkgutil.iter_modules(topics.__path__)
        for row in importlib.import_module(f"{topics.__name__}.{topic.name}").ROWS
    }


def _percent(coverage):
    # Rounded down, so that no cell under the floor is shown as reaching it.
    return "NaN" if coverage.share is None else f"{100 * coverage.hits // coverage.answers}"


def _cell(ours, theirs):
    if ours is None:
        return ""
    text = f"**{_percent(ours)}**" if ours.fails else _percent(ours)
    if theirs is not None:
        text += f" / {_percent(theirs)}"
    if ours.share is not None and ours.unanswered >= _LEAST_SHOWN:
        text += f" ({ours.unanswered:.0%})"
    return text


def run(options):
    rows, lines = all_rows(), {}
    with_peer = options.peers is None or "statsmodels" in options.peers
    for title, row in rows.items():
        if not options.wants(title):
            continue
        draws, ours, theirs = simulate(row, with_peer)
        cells = [_cell(ours.get(method), theirs.get(method)) for method in METHODS]
        lines[row.key] = [*row.key, draws, *cells]
        print(*lines[row.key], sep=" | ", flush=True)
        for method, coverage in ours.items():
            if coverage.fails:
                print(f"    Under {FLOOR:.0%}: {method}, {coverage.label}", flush=True)
        if options.write:
            _update_page(rows, lines)


def _update_page(rows, measured):
    """Rewrite the measured lines of the table, and keep the others."""
    lines = {tuple(line[:2]): line for line in published_rows(PAGE, MARKER)} | measured
    not_run = ["not run", *[""] * len(METHODS)]
    ordered = [lines.get(row.key, [*row.key, *not_run]) for row in rows.values()]
    publish(PAGE, MARKER, table(["Model", "Design", "Draws", *METHODS], ordered, labels=2))
