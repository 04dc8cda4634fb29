"""Draws the data of one row of the table, fits them, and counts the intervals that cover."""

import warnings
import zlib
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import patsy
from scipy import special

import regformula as rf
from calibration.designs import correlated_normals
from calibration.model import Draw
from calibration.questions import OURS, THEIRS

# The least coverage that a 95% interval may have.
FLOOR = 0.9
# Draws are made this many at a time.
BATCH = 100
# A cell gets at least this many draws.
FEWEST_DRAWS = 200
# It gets no more than this many.
MOST_DRAWS = 1000
# It stops sooner once it is this many standard errors above the floor.
CLEARLY_ABOVE = 0.8
# Or this many below. That is more, since the worst of several quantities errs on the low side.
CLEARLY_BELOW = 3
# A quantity with fewer answers than this has no coverage to speak of.
FEWEST_ANSWERS = 30
# How statsmodels fails on degenerate data.
_PEER_ERRORS = (np.linalg.LinAlgError, ValueError, ArithmeticError)


class Coverage(NamedTuple):
    """A method's quantity that is covered least often, and its largest share without an answer."""

    label: str
    hits: int
    answers: int
    unanswered: float

    @property
    def share(self):
        return self.hits / self.answers if self.answers else None

    @property
    def fails(self):
        return self.share is not None and self.share < FLOOR

    @property
    def is_clear(self):
        if self.share is None:
            return True
        z = (self.share - FLOOR) / np.sqrt(FLOOR * (1 - FLOOR) / self.answers)
        return z > CLEARLY_ABOVE or z < -CLEARLY_BELOW


class Tally:
    """The answers of one library to some questions, draw by draw."""

    def __init__(self, fit, questions, refusals):
        self.fit, self.questions, self.refusals = fit, questions, refusals
        self.draws = Counter()
        self.hits = {method: Counter() for method in questions}
        self.answers = {method: Counter() for method in questions}

    def add(self, model, data, methods):
        """Fit one draw, and ask that one fit the questions of some methods."""
        methods = [method for method in methods if method in self.questions]
        if not methods:
            return
        self.draws.update(methods)
        try:
            res = self.fit(data)
        except self.refusals:
            return
        for method in methods:
            with suppress(*self.refusals):
                for label, hit in self.questions[method](res, model, data).items():
                    self.hits[method][label] += int(hit == 1)
                    self.answers[method][label] += int(not np.isnan(hit))

    def coverages(self):
        return {method: self._worst(method) for method in self.questions}

    def _worst(self, method):
        hits, answers = self.hits[method], self.answers[method]
        unanswered = 1 - min(answers.values(), default=0) / self.draws[method]
        judged = [label for label in answers if answers[label] >= FEWEST_ANSWERS]
        label = min(judged, key=lambda label: hits[label] / answers[label], default="")
        return Coverage(label, hits[label], answers[label], unanswered)


def _seeded(*names):
    """Return a generator that depends on the names alone, so that no row affects another."""
    return np.random.default_rng([zlib.crc32(name.encode()) for name in names])


def _draw(row, rows, rng):
    model, design = row
    u = special.ndtr(correlated_normals(rng, rows["id"].to_numpy(), design.correlation))
    response = model.respond(Draw(model.eta(rows["x"]), u, rows, rng))
    return rows.assign(**(response if isinstance(response, dict) else {"y": response}))


def _ours(row, methods):
    model, design = row

    def fit(data):
        unfitted = model.function(model.formula, data, **model.keywords, **design.keywords)
        return unfitted.fit(**model.options, **design.options)

    known = OURS | model.questions
    questions = {method: known[method] for method in methods or known if known[method]}
    return Tally(fit, questions, (rf.Error,))


def _theirs(row, rows, methods):
    model, design = row
    # patsy puts the factor's columns before x, and we put them after it.
    matrix = np.asarray(patsy.dmatrix("g + x", rows))[:, [0, 3, 1, 2]]
    options = {}
    if cluster := design.options.get("cluster"):
        options = {"cov_type": "cluster", "cov_kwds": {"groups": rows[cluster].to_numpy()}}
    asked = [method for method in THEIRS if method in methods and method not in model.peer_lacks]
    questions = {method: THEIRS[method] for method in asked}
    return Tally(lambda data: model.peer(data, matrix, **options), questions, _PEER_ERRORS)


def simulate(row, with_peer=True, methods=None):
    """Return the most draws of a cell, and each method's `Coverage` here and in statsmodels."""
    rows, rng = row.design.rows(_seeded(row.design.name)), _seeded(*row.key)
    ours = _ours(row, methods)
    # statsmodels has no sampling weights, nor the other keywords that a design may bring.
    has_peer = with_peer and row.model.peer and not row.design.keywords
    theirs = _theirs(row, rows, ours.questions) if has_peer else None
    methods, draws = list(ours.questions), 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        while methods and draws < MOST_DRAWS:
            for _ in range(BATCH):
                data = _draw(row, rows, rng)
                ours.add(row.model, data, methods)
                if theirs:
                    theirs.add(row.model, data, methods)
            draws += BATCH
            if draws >= FEWEST_DRAWS:
                coverages = ours.coverages()
                methods = [method for method in methods if not coverages[method].is_clear]
    return draws, ours.coverages(), theirs.coverages() if theirs else {}
