"""Read the left side of a formula as the kind of response that the model needs."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from regformula import limits
from regformula.data.source import Chunk, Source
from regformula.data.values import Array, Factor, Value, as_factor, as_float, label_array
from regformula.design.inputs import Input, columns_of
from regformula.design.request import ResponseKind
from regformula.errors import DataError, FormulaError, count, listing, warn
from regformula.expressions.levels import SeenLevels, recode
from regformula.expressions.nodes import Apply, Column, Function, Node, blaming, evaluate
from regformula.formula import expressions
from regformula.formula.parser import arguments
from regformula.formula.terms import Variable, is_call
from regformula.formula.tokens import quote

Censoring: TypeAlias = Literal["right", "left", "counting"]
# Gives a variable's node, and its value in the first rows.
Learn: TypeAlias = Callable[[Variable], tuple[Node, Value]]

_SURV_FORMS = "Surv(time), Surv(time, event) or Surv(start, stop, event)"
# How labels begin that plainly mean censoring. "No event" does, and "non-cancer death" does not.
_CENSORING = re.compile(r"0$|cens|alive|(no|not|none|noevent)(\b|_)|event.free|living|surviv", re.I)


@dataclass(frozen=True, eq=False)
class Response:
    """The inputs that a left side gives.

    Attributes
    ----------
    columns : dict
        Further row columns: the event and the start of a censored time.
    event : str, optional
        Which outcome counts as 1, if the response is booleans.
    causes : tuple
        The labels of competing events.
    """

    kind: ResponseKind
    values: Input | None = None
    trials: Input | None = None
    columns: dict[str, Input] = field(default_factory=dict)
    event: str | None = None
    censoring: Censoring | None = None
    notes: tuple[str, ...] = ()
    causes: tuple[Any, ...] = ()


def response_variables(variable: Variable | None, kind: ResponseKind) -> list[Variable | None]:
    """Return the variables that a left side reads."""
    if variable is None:
        return []
    if kind in ("censored", "competing"):
        surv = _read_surv(variable)
        return [surv.start, surv.time, surv.event]
    if is_call(variable, "Surv"):
        raise FormulaError(
            f"{variable.label} is a censored time, which this model does not take. "
            "Use rf.survfit, rf.coxph or rf.survreg."
        )
    return [variable]


def bind_response(
    variable: Variable | None, kind: ResponseKind, learn: Learn, whole: Source
) -> Response:
    """Return the inputs of a left side. ``whole`` is the data before any subset."""
    if variable is None:
        return Response(kind)
    if kind in ("censored", "competing"):
        return _censored(_read_surv(variable), learn, whole, may_compete=kind == "competing")
    node, value = learn(variable)
    label = variable.label
    columns = _columns(variable, kind, node, value)
    if columns:
        if kind != "trials" or len(columns) != 2:
            raise FormulaError(
                f"The response {label} has {count(len(columns), 'column')}. Fit one response at a "
                "time; only a binomial model takes two, as cbind(successes, failures)."
            )
        share = Apply(Function("share", _share), tuple(columns))
        trials = Apply(Function("trials", _trials), tuple(columns))
        return Response(kind, Input(label, share), Input(label, trials))
    if kind in ("labels", "ordered"):
        return Response(kind, Input(label, node, is_factor=True))
    if isinstance(value, Factor) and value.kind == "logical":
        event = f"{label} = True" if isinstance(node, Column) else label
        return Response(kind, Input(label, node), event=event)
    return Response(kind, Input(label, node, is_factor=isinstance(value, Factor)))


def _columns(variable: Variable, kind: ResponseKind, node: Node, value: Value) -> list[Node]:
    """Return the columns of a response that has several, and otherwise none."""
    if isinstance(value, Factor):
        return []
    if value.ndim == 2:
        return columns_of(node, value)
    # patsy reads a bare "successes + failures" as two columns. Inside I() it is a sum.
    is_bare_sum = isinstance(variable.tree, expressions.Operation) and variable.tree.symbol == "+"
    if kind == "trials" and is_bare_sum and isinstance(node, Apply):
        return list(node.args) if all(arg.columns for arg in node.args) else []
    return []


def _trials(successes: Value, failures: Value) -> Array:
    successes, failures = as_float(successes), as_float(failures)
    if negative := np.count_nonzero((successes < 0) | (failures < 0)):
        raise DataError(f"the response has a negative count in {count(negative, 'row')}")
    return np.asarray(successes + failures)


def _share(successes: Value, failures: Value) -> Array:
    trials = _trials(successes, failures)
    return np.asarray(as_float(successes) / np.where(trials == 0, 1, trials))


def check_labels(kind: ResponseKind, item: Input, seen: SeenLevels, levels: Array) -> str | None:
    """Raise unless a response's labels suit its model. Of two read as 0 and 1, name the 1."""
    label, labels = item.label, levels.tolist()
    if kind not in ("labels", "ordered"):
        if len(labels) != 2:
            raise DataError(
                f"The response {label} has {len(labels):,} level(s) ({listing(labels)}), but "
                "must be numbers or two labels. For several, use rf.mnlogit or rf.ordinal. To "
                f'model one against the rest, write "{quote(label)} == {labels[-1]!r} ~ ...".'
            )
        if [str(level).lower().rstrip("s") for level in labels] == ["case", "control"]:
            warn(
                f"The event is {label} = {labels[1]}, since that is the second level, so effects "
                f'are reversed. To model the cases, write "{quote(label)} == {labels[0]!r} ~ ...".'
            )
        return f"{label} = {labels[1]}"
    if len(labels) == 1:
        raise DataError(f"The response {label} is {listing(labels)} in every fitted row.")
    if len(labels) > limits.COLUMNS:
        raise DataError(
            f"The response {label} has {len(labels):,} levels, and the limit is "
            f"{limits.COLUMNS:,}. If it is a measurement, use rf.ols."
        )
    if kind == "ordered" and not _has_order(item, seen.like, labels):
        raise DataError(
            f"The response {label} has labels ({listing(labels)}) but no declared order. List "
            f'them from lowest to highest, as in "ordered({quote(label)}, levels=[...]) ~ ...", '
            "or store them as pd.Categorical(..., categories=[...], ordered=True)."
        )
    return None


def empty_labels(item: Input, seen: SeenLevels) -> list[str]:
    """Return a note on the response's declared categories that no fitted row has, if any."""
    if seen.like.kind != "category":
        return []
    empty = pd.Index(seen.like.levels).difference(pd.Index(seen.used), sort=False).tolist()
    if not empty:
        return []
    return [f"Categories of {item.label} that no fitted row has are left out: {listing(empty)}."]


def _has_order(item: Input, factor: Factor, labels: list[object]) -> bool:
    if not any(isinstance(label, str) for label in labels):
        return True
    if factor.kind != "category":
        return False
    if factor.ordered or not isinstance(item.node, Column):
        return True
    # astype("category") sorts the labels, so alphabetical order declares nothing.
    declared = [str(level) for level in factor.levels]
    return declared != sorted(declared)


class _Surv(NamedTuple):
    time: Variable
    event: Variable | None
    start: Variable | None
    censoring: Censoring


def _read_surv(call: Variable) -> _Surv:
    """Match the arguments of R's ``Surv(time, time2, event, type)``."""
    if not is_call(call, "Surv"):
        raise FormulaError(f"This model needs a censored time as its response: {_SURV_FORMS}.")
    positional, given = arguments(call)
    free = [name for name in ("time", "time2", "event", "type") if name not in given]
    is_known = given.keys() <= {"time", "time2", "event", "type"} and len(positional) <= len(free)
    given |= dict(zip(free, positional, strict=False))
    if not is_known or "time" not in given:
        raise FormulaError(f"{call.label} is not one of {_SURV_FORMS}.")
    if "time2" in given and "event" in given:
        surv = _Surv(given["time2"], given["event"], given["time"], "counting")
    else:
        surv = _Surv(given["time"], given.get("event") or given.get("time2"), None, "right")
    if "type" not in given:
        return surv
    match given["type"].tree:
        case expressions.Literal("left", _) if surv.start is None:
            return surv._replace(censoring="left")
        case expressions.Literal(censoring, _) if censoring == surv.censoring:
            return surv
    raise FormulaError(
        f'In {call.label}: type must be "right" or "left" with one time, and "counting" with two. '
        "Interval censoring is not supported. For competing events write Surv(time, factor(cause))."
    )


def _censored(surv: _Surv, learn: Learn, whole: Source, may_compete: bool) -> Response:
    time = Input(surv.time.label, learn(surv.time)[0])
    causes: tuple[Any, ...] = ()
    if surv.event is None:
        event = Input(time.label, Apply(Function("event", _all_events), (time.node,)))
        note = "Every time is an event; none is censored."
    else:
        node, first = learn(surv.event)
        if may_compete and isinstance(first, Factor) and first.kind != "logical":
            event, note, causes = _competing_events(surv.event, node, whole)
        else:
            event, note = _event(surv.event, node, first, whole)
    columns = {"event": event}
    if surv.start is not None:
        start = Apply(Function("start", _start), (learn(surv.start)[0], time.node))
        columns["start"] = Input(f"{surv.start.label} < {time.label}", start)
    return Response(
        "censored", time, columns=columns, censoring=surv.censoring, notes=(note,), causes=causes
    )


def _competing_events(
    variable: Variable, node: Node, whole: Source
) -> tuple[Input, str, tuple[Any, ...]]:
    """Return the event as 0 for censoring and 1, 2, ... for its causes, a note, and the causes.

    As in R, the first level is censoring. That is decided on all rows, and a declared first level
    counts even if no row has it.
    """
    label = variable.label
    with blaming(label):
        seen = whole.reduce(node.columns, lambda c: SeenLevels.of(as_factor(evaluate(node, c))))
        levels = [] if seen is None else seen.in_order().tolist()
    if seen is not None and seen.like.kind == "category" and seen.like.reference is None:
        levels = list(dict.fromkeys([*seen.like.levels[:1].tolist(), *levels]))
    if not 2 <= len(levels) <= limits.CAUSES + 1:
        raise DataError(
            f"The event {label} has {count(len(levels), 'level')} ({listing(levels, 4)}). It needs "
            f"one for censoring, and one for each of up to {limits.CAUSES} causes."
        )
    note = f"In {label}, {levels[0]!r} is censored, and the causes are {listing(levels[1:])}."
    is_plain = levels[0] == 0 or _CENSORING.match(str(levels[0]))
    if not is_plain and "levels" not in variable.code and levels == sorted(levels, key=str):
        warn(
            f"{note} That is only because {levels[0]!r} comes first. If it is not censoring, give "
            "the order as in factor(cause, levels=[...]). The first level need not occur."
        )
    codes = Apply(Function("event", partial(_cause_codes, label_array(levels))), (node,))
    return Input(label, codes), note, tuple(levels[1:])


def _cause_codes(levels: Array, value: Value) -> Array:
    codes = recode(as_factor(value), levels)
    return np.where(codes < 0, np.nan, codes)


def _event(variable: Variable, node: Node, first: Value, whole: Source) -> tuple[Input, str]:
    """Return the event as 0 and 1, and a note that says which value it was.

    As in R, 1 and 2 mean censored and event. That is decided on all rows, so that a subset or a
    chunk that happens to hold only 1s is not taken for events.
    """
    label = variable.label
    if isinstance(first, Factor) and first.kind == "logical":
        is_column = isinstance(node, Column)
        return Input(label, node), f"The event is {label}{' = True' if is_column else ''}."
    if isinstance(first, Factor) and (first.codes >= 0).any():
        raise DataError(
            f"The event {label} holds labels ({listing(first.levels.tolist(), 4)}). Say which "
            f"is the event, as in Surv(time, {variable.code} == {_likely_event(first)!r})."
            f"{_if_competing(variable.code) if len(first.levels) > 2 else ''}"
        )

    def distinct(chunk: Chunk) -> list[float]:
        values = as_float(evaluate(node, chunk))
        # Comparing is several times as fast as hashing, and most values are these.
        is_zero, is_one = values == 0, values == 1
        usual = [0.0] * bool(is_zero.any()) + [1.0] * bool(is_one.any())
        values = np.append(usual, pd.unique(values[~(is_zero | is_one)]))
        return list(values[~np.isnan(values)][:4].tolist())

    with blaming(label):
        values = set(whole.reduce(node.columns, distinct) or ())
    if values <= {0, 1}:
        return Input(label, node), f"The event is {label} = 1, and 0 is censored."
    if values <= {1, 2}:
        shifted = Apply(Function("event", partial(_less, 1.0)), (node,))
        return Input(label, shifted), f"The event is {label} = 2, and 1 is censored."
    raise DataError(
        f"The event {label} must be 0 and 1, 1 and 2, or booleans, but it holds "
        f"{listing([f'{value:g}' for value in sorted(values)], quote=False)}. Say which is the "
        f"event, as in Surv(time, {variable.code} == {max(values):g})."
        f"{_if_competing(f'factor({variable.code})') if len(values) > 2 else ''}"
    )


def _likely_event(labels: Factor) -> object:
    """Return the label to show in an example: never one that plainly means censoring."""
    levels = labels.levels.tolist()
    events = [level for level in levels if not _CENSORING.match(str(level))]
    return events[0] if events and len(events) < len(levels) else "the event's label"


def _if_competing(factor: str) -> str:
    return (
        " If the other events compete with it, that suits only the cause-specific hazard ratios of "
        "rf.coxph: one less its survival overstates the risk. For risks write "
        f"Surv(time, {factor}), with censoring as the first level, in rf.survfit for the "
        "cumulative incidence or in rf.finegray for a regression."
    )


def _less(amount: float, value: Value) -> Array:
    return as_float(value) - amount


def _all_events(time: Value) -> Array:
    return np.ones(len(time))


def _start(start: Value, stop: Value) -> Array:
    """Return the start times. As in R, a row that is never at risk counts as missing."""
    start, stop = as_float(start), as_float(stop)
    return np.where(start >= stop, np.nan, start)
