"""The data and formulas that are timed."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Case:
    """A model of ``numbers`` numeric columns and some factors. ``goals`` maps peers to ratios."""

    model: str
    rows: int
    numbers: int
    levels: tuple[int, ...] = ()
    interaction: bool = False
    strings: bool = False
    absorbed: bool = False
    movers: float = 1.0
    cov: str = "iid"
    summary: bool = False
    first_use: bool = False
    missing: float = 0.0
    weighted: bool = False
    goals: tuple[tuple[str, float], ...] = ()

    @property
    def numeric(self):
        return [f"x{i}" for i in range(self.numbers)]

    @property
    def factors(self):
        return [f"f{i}" for i in range(len(self.levels))]

    @property
    def formula(self):
        if self.absorbed:
            return f"y ~ {' + '.join(self.numeric)} | {' + '.join(self.factors)}"
        return "y ~ " + " + ".join(self.numeric + self.factors + ["x0:f0"] * self.interaction)

    @property
    def title(self):
        kind = "absorbed" if self.absorbed else "string" if self.strings else "categorical"
        parts = [self.model, f"{self.rows:,} × {self.numbers}"]
        if self.levels:
            parts.append(f"{kind} {' + '.join(f'{n:,}' for n in self.levels)}")
        extras = {
            "interaction": self.interaction,
            f"{self.movers:.0%} movers": self.movers < 1,
            self.cov: self.cov != "iid",
            "summary": self.summary,
            "first use": self.first_use,
            f"{self.missing:.0%} missing": self.missing,
            "weights": self.weighted,
        }
        return ", ".join(parts + [name for name, is_set in extras.items() if is_set])

    def data(self, seed=0):
        random, n = np.random.default_rng(seed), self.rows
        columns = {name: random.normal(i % 3, 1, n) for i, name in enumerate(self.numeric)}
        eta = sum((x - x.mean()) * random.normal() for x in columns.values()) / self.numbers**0.5
        codes = [random.integers(size, size=n) for size in self.levels]
        if self.movers < 1:
            # Workers stay with one firm, except for a few who spend some rows at another.
            moves = (random.random(self.levels[0]) < self.movers)[codes[0]] & (
                random.random(n) < 0.5
            )
            step = random.integers(1, self.levels[1], self.levels[0])[codes[0]]
            codes[1] = (codes[0] + moves * step) % self.levels[1]
        for name, size, code in zip(self.factors, self.levels, codes, strict=True):
            eta = eta + random.normal(0, 0.3, size)[code]
            if self.absorbed:
                columns[name] = code
                columns["x0"] += random.normal(size=size)[code]
            else:
                labels = pd.Categorical.from_codes(code, [f"level{i:04}" for i in range(size)])
                columns[name] = pd.Series(labels).astype(str) if self.strings else labels
        columns["y"] = {
            "ols": lambda: eta + random.normal(size=n),
            "logit": lambda: 1.0 * (random.logistic(size=n) < eta),
            "poisson": lambda: 1.0 * random.poisson(np.exp(eta / 2)),
        }[self.model]()
        if self.cov == "cluster":
            columns["cl"] = random.integers(1000, size=n)
        if self.weighted:
            columns["w"] = random.uniform(0.5, 2, n)
        for name in self.numeric if self.missing else ():
            columns[name][random.random(n) < self.missing / self.numbers] = np.nan
        return pd.DataFrame(columns)


def goals(**ratios):
    return tuple(ratios.items())


M = 1_000_000
CASES = [
    Case("ols", 333, 4, (3,), goals=goals(statsmodels=10, R=1)),
    Case("ols", 333, 4, (3,), strings=True, goals=goals(statsmodels=10, R=1)),
    Case("ols", 333, 4, (3,), strings=True, first_use=True, goals=goals(statsmodels=5)),
    Case("ols", 333, 4, (3,), strings=True, summary=True, goals=goals(statsmodels=10)),
    Case("logit", 333, 4, (3,), strings=True, goals=goals(statsmodels=5)),
    *(
        Case(model, 30_000, 10, (20,), strings=strings, goals=goals(statsmodels=10, fastest=2))
        for model in ("ols", "logit")
        for strings in (False, True)
    ),
    Case("ols", 30_000, 10, goals=goals(statsmodels=10, fastest=2)),
    Case("logit", 30_000, 10, goals=goals(statsmodels=10, fastest=2)),
    Case("ols", 200_000, 5, (500,), goals=goals(glum=3)),
    Case("ols", 20_000, 500, goals=goals(fastest=2)),
    Case("ols", M, 20, goals=goals(sklearn=5)),
    Case("ols", M, 20, missing=0.05),
    Case("ols", M, 20, weighted=True),
    Case("ols", M, 20, cov="HC3", goals=goals(statsmodels=10)),
    Case("ols", M, 20, cov="cluster", goals=goals(statsmodels=10)),
    Case("ols", M, 10, (20, 50), interaction=True, goals=goals(glum=4)),
    Case("ols", M, 10, (20, 50), interaction=True, strings=True),
    Case("logit", M, 20, goals=goals(glum=3)),
    Case("logit", M, 10, (20,), goals=goals(glum=2.5)),
    Case("poisson", M, 10, (20,), goals=goals(glum=2.5)),
    Case("ols", M, 5, (100_000, 1000), absorbed=True, goals=goals(fixest=2, pyfixest=4)),
    Case("ols", M, 5, (100_000, 1000), absorbed=True, movers=0.02, goals=goals(pyfixest=1)),
    Case("ols", M, 5, (100_000, 1000, 20), absorbed=True, goals=goals(pyfixest=1)),
    Case("ols", 10 * M, 20),
    Case("logit", 10 * M, 20),
]
