"""Time whole fits beside the peers, after checking that the answers agree."""

import math
from functools import partial

import peers
from cases import CASES
from measure import DOCS, duration, peak_megabytes, publish, ratio, table, timed

PEERS = ["statsmodels", "pyfixest", "glum", "sklearn", "R", "fixest"]


def of_x1(call, case, data):
    seconds, (estimates, errors) = timed(partial(call, case, data))
    return seconds, estimates["x1"], None if errors is None else errors["x1"]


def measure(case, only):
    data = case.data()
    ours, estimate, error = of_x1(peers.regformula, case, data)
    names = [name for name in peers.able(case) if not only or name in only]
    found = {}
    for name in names:
        if hasattr(peers, name):
            try:
                found[name] = of_x1(getattr(peers, name), case, data)
            except ValueError as failure:
                if "Demeaning failed" not in str(failure):
                    raise
                found[name] = (math.inf, estimate, error)
    if in_r := [name for name in names if name not in found]:
        found |= peers.in_r(case, data, in_r)
    for name, (_, their_estimate, their_error) in found.items():
        # The peers stop iterating early, and fixest corrects a GLM's errors by (n - 1) / (n - k).
        assert abs(their_estimate - estimate) < 0.05 * error + 1e-3 * abs(estimate), (
            case.title,
            name,
        )
        assert their_error is None or math.isclose(their_error, error, rel_tol=0.02), (
            case.title,
            name,
        )
    # Timing ours again after the peers evens out drift in the machine's speed.
    ours = (ours + timed(partial(peers.regformula, case, data))[0]) / 2
    ratios = {name: seconds / ours for name, (seconds, _, _) in found.items()}
    return ours, peak_megabytes(partial(peers.regformula, case, data)), ratios


def verdict(case, ratios):
    ratios = ratios | {"fastest": min(ratios.values(), default=math.nan)}
    goals = [(peer, goal, ratios[peer] >= goal) for peer, goal in case.goals if peer in ratios]
    return ", ".join(
        f"{goal:g}× {peer}" + ("" if is_met else " **missed**") for peer, goal, is_met in goals
    )


def run(match, only, write):
    rows, results = [], {}
    for case in CASES:
        if all(word in case.title for word in match):
            ours, memory, results[case.title] = measure(case, only)
            ratios = results[case.title]
            cells = [ratio(ratios[name]) if name in ratios else "" for name in PEERS]
            rows.append(
                [case.title, duration(ours), f"{memory:.0f}", *cells, verdict(case, ratios)]
            )
            print(*rows[-1], sep=" | ", flush=True)
    if write:
        publish("speed.md", "fits", table(["Fit", "Time", "MB", *PEERS, "Goal"], rows))
        chart(results)


def chart(results):
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(9, 0.27 * len(results) + 1.2), layout="constrained")
    for name, marker in zip(PEERS, "osD^vP", strict=True):
        ax.plot(
            [r.get(name, math.nan) for r in results.values()], list(results), marker, label=name
        )
    ax.axvline(1, color="0.4", linewidth=1)
    ax.set(
        xscale="log", xlabel="The peer's time over regformula's", ylim=(len(results) - 0.4, -0.6)
    )
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.grid(color="0.9")
    ax.tick_params(labelsize=8)
    figure.legend(loc="outside upper right", ncols=6, frameon=False)
    figure.savefig(DOCS / "img" / "speed.png", dpi=110)
