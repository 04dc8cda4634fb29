"""Two ways to write one model must give the same answer to every question, or a refusal.

Each pair is asked a few questions, drawn by its name. With REGFORMULA_SEEDS=5, five other models
of each kind are drawn, and each pair is asked everything.
"""

import inspect
import os
import re
from functools import cache

import numpy as np
import pytest
from drawing import KINDS, draw
from pairs import PAIRS, chunks
from questions import QUESTIONS, Refusal, Respondent

import regformula as rf

pytestmark = pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")

MORE_SEEDS = range(1, int(os.environ.get("REGFORMULA_SEEDS", "0")) + 1)
DRAWN_QUESTIONS = 5
# Below this, a number is compared as if it had this size, since it may be zero by chance.
SMALL = 1e-2

IN_MEMORY_ONLY = (
    r"absorbed|coxph|survfit|finegray|conditional|quantreg|logistic ridge|rlm|mixed|gls"
)
FEWEST_ANSWERED = 16
# The same for a fit with no covariance, which has no tests.
FEWEST_WITHOUT_TESTS = 13


@cache
def plain_respondent(kind, seed):
    return Respondent(draw(kind, seed))


def cases():
    for seed in MORE_SEEDS or [0]:
        for kind in KINDS:
            plain = draw(kind, seed)
            for make_pair in PAIRS:
                if make_pair.__name__ not in plain.kind.unlike and make_pair(plain):
                    name = f"{kind}-{make_pair.__name__}-{seed}"
                    yield pytest.param(kind, make_pair, seed, id=name)


def questions_for(kind, make_pair):
    always = list(KINDS[kind].always)
    if "coefficients" not in always:
        return always
    others = [question for question in QUESTIONS if question not in always]
    if MORE_SEEDS:
        return always + others
    random = np.random.RandomState(list(f"{kind} {make_pair.__name__}".encode()))
    return always + random.choice(others, DRAWN_QUESTIONS, replace=False).tolist()


def disagreements(pair, question, first, second):
    """Yield a line for each number in which two answers differ and should not."""
    tolerance = max(pair.tolerance, pair.first.kind.tolerance)
    for label in first | second:
        name = f"{question}: {label}"
        a, b = first.get(label), second.get(label)
        if a is None or b is None:
            excuse = pair.one_sided
        elif a == b or abs(a - b) <= tolerance * max(abs(a), abs(b), SMALL) < np.inf:
            continue
        elif np.isnan(b):
            excuse = "" if np.isnan(a) else pair.may_lack
        else:
            excuse = pair.differ
        if not re.search(excuse, name) and not re.search(pair.differ, name):
            yield f"{name} is {a} and {b}"


@pytest.mark.parametrize(("kind", "make_pair", "seed"), list(cases()))
def test_two_writings_agree(kind, make_pair, seed):
    plain = plain_respondent(kind, seed)
    pair = make_pair(plain.writing)
    respondents = [
        plain if writing is plain.writing else Respondent(writing)
        for writing in (pair.first, pair.second)
    ]
    may_refuse_all = make_pair is chunks and re.search(IN_MEMORY_ONLY, kind)
    faults = []
    for question in questions_for(kind, make_pair):
        answers = [respondent.answer(question) for respondent in respondents]
        refusals = [answer for answer in answers if isinstance(answer, Refusal)]
        if not refusals:
            faults += list(disagreements(pair, question, *answers))[:1]
        elif question in KINDS[kind].always and not may_refuse_all:
            faults.append(f"{question} is refused: {refusals[0].reason}")
        elif len(refusals) == 1 and not pair.may_refuse:
            faults.append(f"{question} is refused by one alone: {refusals[0].reason}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "predictions" in KINDS[kind].always])
def test_each_model_answers_most_questions_with_numbers(kind):
    plain = plain_respondent(kind, 0)
    answers = [plain.answer(question) for question in QUESTIONS]
    numbers = [list(answer.values()) for answer in answers if not isinstance(answer, Refusal)]
    fewest = FEWEST_ANSWERED if hasattr(plain.result, "bse") else FEWEST_WITHOUT_TESTS
    assert sum(np.isfinite(values).any() for values in numbers) >= fewest


def test_every_model_function_takes_part():
    exported = [getattr(rf, name) for name in rf.__all__]
    makes_a_model = {
        function
        for function in filter(inspect.isfunction, exported)
        if inspect.signature(function).return_annotation in ("Model", rf.Model)
    }
    # The general function is the second writing of the backend's pair.
    assert makes_a_model == {kind.function for kind in KINDS.values()} | {rf.model}


def test_a_real_difference_is_found():
    plain = plain_respondent("ols", 0)
    other = Respondent(plain.writing.with_columns(y=lambda d: d.y + 1e-4 * d.x**3))
    pair = chunks(plain.writing)
    # The first does not depend on the response, the second is a count, and least squares lacks
    # the others.
    for question in QUESTIONS.keys() - {"vif", "wild bootstrap", "survival", "variances"}:
        assert list(disagreements(pair, question, plain.answer(question), other.answer(question)))
