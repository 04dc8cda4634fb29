"""Time a whole fit beside its peers, check that the answers agree, and tabulate the ratios."""

import json
import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pandas as pd
from measure import (
    BUDGET,
    SLOW,
    duration,
    in_turns,
    peak_megabytes,
    publish,
    ratio,
    show,
    table,
    timed,
)
from statsmodels import formula

RSCRIPT = os.environ.get("RSCRIPT") or shutil.which("Rscript")
# Fits to fewer rows than this are timed in turns with each peer.
SMALL = 1000
formula.options.formula_engine = "patsy"


@dataclass(frozen=True)
class InR:
    """A peer in R: its package, and code that gives an estimate and its error from the data d."""

    package: str
    code: str


@dataclass(frozen=True)
class Contest:
    """One row of a table.

    ``ours`` and each peer in Python take the data, and return one estimate and its standard
    error, or None for an error that is not comparable. ``goals`` maps a peer, or "fastest", to
    a ratio. The peers stop iterating early, so an estimate may differ by ``leeway`` of its error,
    and an error by ``error_leeway`` of itself. The peers in Python are first run on the small data
    of ``rehearsal``, in case they import or compile something and so seem slow.
    """

    title: str
    data: Callable[[], pd.DataFrame]
    ours: Callable
    peers: dict[str, Callable | InR]
    goals: dict[str, float] = field(default_factory=dict)
    leeway: float = 0.2
    error_leeway: float = 0.05
    rehearsal: Callable[[], pd.DataFrame] | None = None


def in_r(peers, data):
    """Return the seconds, estimate and error of each peer whose package is installed."""
    with tempfile.TemporaryDirectory() as folder:
        kinds = {}
        for name, values in data.items():
            if isinstance(values.dtype, pd.CategoricalDtype):
                kinds[name] = "factor"
            else:
                kinds[name] = {"f": "double", "i": "integer"}.get(values.dtype.kind, "character")
            is_text = kinds[name] in ("factor", "character")
            numbers = values.astype("category").cat.codes if is_text else values
            numbers.to_numpy(float).tofile(Path(folder, name))
        job = {"folder": folder, "rows": len(data), "kinds": kinds, "budget": BUDGET, "slow": SLOW}
        job["peers"] = {name: vars(peer) for name, peer in peers.items()}
        Path(folder, "job.json").write_text(json.dumps(job))
        script = Path(__file__).with_suffix(".R")
        output = subprocess.check_output([RSCRIPT, script, Path(folder, "job.json")])
    return {name: (found[0], found[1:]) for name, found in json.loads(output).items() if found}


def agrees(contest, ours, theirs):
    (estimate, error), (their_estimate, their_error) = ours, theirs
    if not abs(their_estimate - estimate) < contest.leeway * error:
        return False
    return their_error is None or math.isclose(their_error, error, rel_tol=contest.error_leeway)


def measure(contest, options):
    """Return our seconds and megabytes, each peer's ratio, and each peer's cell of the table."""
    data = contest.data()
    call = partial(contest.ours, data)
    seconds, answer = timed(call)
    found, peers_in_r, ours_beside = {}, {}, {}
    for name, peer in contest.peers.items():
        if options.peers is not None and name not in options.peers:
            continue
        if isinstance(peer, InR):
            peers_in_r[name] = peer
        else:
            if contest.rehearsal:
                peer(contest.rehearsal())
            if len(data) < SMALL:
                ours_beside[name], their_seconds = in_turns(call, partial(peer, data))
                found[name] = their_seconds, peer(data)
            else:
                found[name] = timed(partial(peer, data))
    if RSCRIPT and peers_in_r:
        found |= in_r(peers_in_r, data)
    # Timing ours again after the peers evens out drift in the machine's speed.
    seconds = (seconds + timed(call)[0]) / 2
    ratios, cells = {}, {}
    for name, (their_seconds, their_answer) in found.items():
        if agrees(contest, answer, their_answer):
            ratios[name] = their_seconds / ours_beside.get(name, seconds)
            cells[name] = ratio(ratios[name])
        else:
            cells[name] = options.disagree(contest.title, name, answer, their_answer)
    return seconds, peak_megabytes(call), ratios, cells


def verdict(goals, ratios):
    if ratios:
        ratios = ratios | {"fastest": min(ratios.values())}
    return ", ".join(
        f"{goal:g}× {peer}" + ("" if ratios[peer] >= goal else " **missed**")
        for peer, goal in goals.items()
        if peer in ratios
    )


def run_contests(suite, contests, peers, options):
    """Print a suite's table, with a column for each peer, and return each row's ratios."""
    rows, results = [], {}
    header = show(["Fit", "Time", "MB", *peers, "Goal"])
    for contest in contests:
        if options.wants(contest.title):
            seconds, memory, ratios, cells = measure(contest, options)
            row = [contest.title, duration(seconds), f"{memory:.0f}"]
            row += [cells.get(name, "") for name in peers]
            rows.append(show([*row, verdict(contest.goals, ratios)]))
            results[contest.title] = ratios
    if options.write:
        publish("speed.md", suite, table(header, rows))
    return results
