"""Run long jobs: on threads, with results that do not depend on the cores, and with progress."""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from regformula.data.source import merge_all

T = TypeVar("T")

# The items are always grouped into the same lanes, so sums round the same way on any machine.
_LANES = 8
# BLAS itself uses one thread for work on fewer numbers than this.
_SMALL_WORK = 10_000
# Jobs that end sooner, in seconds, show no progress bar.
_DELAY = 2.0
# Tells a thread of a pool that it is one, so that it opens no pool of its own.
_local = threading.local()


def cores() -> int:
    """Return how many threads may work at once.

    Whoever limits NumPy's threads, by OMP_NUM_THREADS or threadpoolctl, means ours as well.
    """
    if hasattr(os, "sched_getaffinity"):
        limits = [len(os.sched_getaffinity(0))]
    else:
        limits = [os.cpu_count() or 1]
    # The variable may list a number for each level of nesting, as in "4,2".
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        limits.append(int(outermost))
    return min(*limits, *serial_blas.users_limits(), _LANES)


@cache
def _controller() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _blas_threads() -> list[int]:
    return [library.num_threads for library in _controller().lib_controllers if library.num_threads]


class _SerialBlas:
    """Keeps BLAS to one thread while anyone is inside, and then restores its setting.

    After each call, idle BLAS threads spin for a while and would take the cores from ours.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._limit: Any = None
        self._before: list[int] = []

    def users_limits(self) -> list[int]:
        """Return the number of threads that each BLAS library is allowed, apart from our limit."""
        with self._lock:
            return self._before if self._users else _blas_threads()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._before = _blas_threads()
                self._limit = _controller().limit(limits=1)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limit.restore_original_limits()


serial_blas = _SerialBlas()


def own_threads(entries: float) -> AbstractContextManager[None]:
    """Return the context for work on so many numbers. Small work never wakes BLAS's threads."""
    return serial_blas() if entries > _SMALL_WORK else nullcontext()


@contextmanager
def pool() -> Iterator[ThreadPoolExecutor]:
    """Open a pool of threads that drops its waiting work on an error or Ctrl-C."""
    with serial_blas():
        executor = ThreadPoolExecutor(
            cores(), initializer=setattr, initargs=(_local, "pooled", True)
        )
        try:
            yield executor
        finally:
            executor.shutdown(cancel_futures=True)


def in_parallel(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Return ``function`` of each item, using every core."""
    if len(items) < 2 or getattr(_local, "pooled", False):
        return [function(item) for item in items]
    if cores() == 1:
        with serial_blas():
            return [function(item) for item in items]
    with pool() as executor:
        return list(executor.map(function, items))


def as_they_come(
    function: Callable[[Any], T], items: Iterator[Any], ahead: int
) -> Generator[T, None, None]:
    """Yield ``function`` of each item in order, working on so many while the next is fetched."""
    first = list(itertools.islice(items, 2))
    if len(first) < 2 or cores() < 2 or getattr(_local, "pooled", False):
        yield from map(function, itertools.chain(first, items))
        return
    with pool() as executor:
        pending: deque[Future[T]] = deque()
        for item in itertools.chain(first, items):
            pending.append(executor.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_reduce(function: Callable[[Any], Any], items: Sequence[Any]) -> Any:
    """Return the merge of ``function`` over the items, in their order."""
    if len(items) == 1:
        return function(items[0])
    lanes = min(_LANES, len(items))
    cuts = [len(items) * lane // lanes for lane in range(lanes + 1)]
    groups = [items[start:stop] for start, stop in itertools.pairwise(cuts)]
    return merge_all(in_parallel(lambda group: merge_all(map(function, group)), groups))


def progress_bar(title: str, unit: str, total: int | None, is_wanted: bool = True) -> Any:
    """Return a tqdm bar that appears once a job proves long, and is cleared at its end."""
    from tqdm import tqdm

    options = {"unit": f" {unit}", "unit_scale": unit == "rows", "delay": _DELAY, "leave": False}
    # A program with no console, such as pythonw, has no stderr.
    is_shown = is_wanted and sys.stderr is not None
    return tqdm(desc=title, total=total, disable=not is_shown, **options)
