"""The data and formulas that are timed."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Case:
    """A model of ``numbers`` numeric columns and some factors. In "iv", z instruments x0.

    ``goals`` maps peers to ratios. ``without`` names peers that would take too long.
    """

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
    goals: dict[str, float] = field(default_factory=dict)
    without: tuple[str, ...] = ()

    def resized(self, rows):
        """Return the case with other rows. An absorbed level keeps its number of them."""
        if not self.absorbed:
            return replace(self, rows=rows)
        levels = tuple(max(size * rows // self.rows, min(size, 20)) for size in self.levels)
        return replace(self, rows=rows, levels=levels)

    @property
    def numeric(self):
        return [f"x{i}" for i in range(self.numbers)]

    @property
    def factors(self):
        return [f"f{i}" for i in range(len(self.levels))]

    @property
    def formula(self):
        absorbed = f" | {' + '.join(self.factors)}" if self.absorbed else ""
        if self.model == "iv":
            return f"y ~ {' + '.join(self.numeric[1:])}{absorbed} | x0 ~ z"
        if self.absorbed:
            return f"y ~ {' + '.join(self.numeric)}{absorbed}"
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
            "iv": lambda: eta + random.normal(size=n),
            "logit": lambda: 1.0 * (random.logistic(size=n) < eta),
            "poisson": lambda: 1.0 * random.poisson(np.exp(eta / 2)),
        }[self.model]()
        if self.model == "iv":
            columns["z"] = columns["x0"] + random.normal(size=n)
        if self.cov == "cluster":
            columns["cl"] = random.integers(1000, size=n)
        if self.weighted:
            columns["w"] = random.uniform(0.5, 2, n)
        for name in self.numeric if self.missing else ():
            columns[name][random.random(n) < self.missing / self.numbers] = np.nan
        return pd.DataFrame(columns)
