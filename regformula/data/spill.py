"""A temporary file of chunks."""

from __future__ import annotations

import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from regformula.data.source import Chunk
from regformula.errors import DataError


class Spill:
    """Chunks on disk, which any number of threads may read.

    The file has no name, so the system frees it however the process ends, and no other program
    can write to it. Chunks are stored as they are in memory, which needs no conversion either way.
    """

    def __init__(self, label: str) -> None:
        self.rows = 0
        self._label = label
        self._starts = [0]
        self._lock = threading.Lock()
        with self._writing():
            self._file = tempfile.TemporaryFile(buffering=0, prefix="regformula-")  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def append(self, chunk: Chunk) -> None:
        """Write a chunk after the others."""
        unwritten = memoryview(pickle.dumps(chunk, pickle.HIGHEST_PROTOCOL))
        with self._writing():
            # The system may take only a part, and says why at the next attempt.
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        self._starts.append(self._file.tell())
        self.rows += chunk.size

    def chunk(self, number: int) -> Chunk:
        """Read one chunk."""
        start, stop = self._starts[number : number + 2]
        with self._lock:
            self._file.seek(start)
            stored = self._file.read(stop - start)
        chunk: Chunk = pickle.loads(stored)
        return chunk

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"The columns of {self._label} are too large for memory, and writing them to "
                f"{tempfile.gettempdir()} failed: {error.strerror}. Free some disk space, or set "
                "TMPDIR to a folder that has more."
            ) from error
