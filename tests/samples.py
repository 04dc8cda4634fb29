"""Data that several tests, and the R script, share."""

import numpy as np
import pandas as pd

import regformula as rf


def small():
    return pd.DataFrame(
        {
            "x": range(1, 13),
            "z": [2.5, 0.5, 3.0, 1.5, 4.0, 2.0, 5.5, 3.5, 1.0, 6.0, 4.5, 5.0],
            "y": [3.1, 2.4, 5.9, 4.2, 8.8, 6.1, 12.3, 10.4, 9.0, 17.6, 16.2, 19.9],
            "g": list("abcabcaabcab"),
            "h": list("uuvvuuvuvvuv"),
            "b": [0, 0, 1, 0, 0, 1, 0, 1, 1, 0, 1, 1],
            "k": [1, 0, 4, 2, 3, 7, 5, 9, 4, 12, 8, 15],
            "t": [1, 1, 2, 1, 2, 3, 2, 4, 1, 3, 2, 4],
            "w": [1, 2, 1, 3, 2, 1, 4, 1, 2, 5, 1, 3],
            "cl": [1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4],
        }
    )


def panel(n=1500):
    """Unbalanced factors with singletons and gaps. RandomState's stream is frozen."""
    random = np.random.RandomState(7)
    firm, year = random.randint(0, 400, n), random.randint(2000, 2012, n)
    x, z = random.normal(size=(2, n))
    x += firm / 200
    g = random.choice(list("abc"), n, p=[0.5, 0.3, 0.2])
    eta = 0.3 * x - 0.2 * z + 0.4 * (g == "b")
    trials = random.randint(1, 9, n)
    successes = random.binomial(trials, 0.15 * np.exp(eta / 2))
    frame = pd.DataFrame(
        {
            "firm": firm,
            "year": year,
            "state": firm // 16,
            "product": random.choice([f"p{i:02}" for i in range(15)], n),
            "x": x,
            "z": z,
            "g": g,
            "w": random.uniform(0.5, 3, n),
            "f": random.randint(1, 4, n),
            "y": eta + np.sin(firm) + (year - 2000) / 5 + random.normal(size=n) * (1 + abs(z)),
            "b": random.binomial(1, 0.3 * np.exp(eta / 3)),
            "k": random.poisson((6 + 2 * eta) * random.gamma(3, 1 / 3, n)),
            "pos": random.gamma(8, (5 + eta) / 8),
            "s": successes,
            "r": trials - successes,
        }
    )
    frame.loc[::97, "z"] = np.nan
    return frame


def fatalities():
    """Fourteen states over seven years, with gaps."""
    frame = rf.datasets.load("AER::Fatalities")[:98]
    frame = frame[np.arange(1, 99) % 9 != 0]
    return frame.assign(rate=1e4 * frame.fatal / frame["pop"], w=frame["pop"] / 1e6)
