"""One Parquet file, as runs of row groups."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd

from regformula.data.lazy import batch_columns
from regformula.data.stream import CHUNK_ROWS
from regformula.errors import require


class ParquetFile:
    """A Parquet file, with the columns that ``folders`` such as ``year=2024`` give it."""

    def __init__(self, path: str, folders: Sequence[str]) -> None:
        reader = require("pyarrow.parquet", "files").ParquetFile
        # A buffer keeps memory flat in long row groups; a small one spares pages a second copy.
        self._open = partial(reader, path, pre_buffer=False, buffer_size=2**14)
        with self._open() as file:
            index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
            stored = [name for name in file.schema_arrow.names if name not in index]
            self.size: int | None = file.metadata.num_rows
            self._groups = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
        self._keys = {key: _value(unquote(text)) for key, text in pairs if key not in stored}
        self.names = [*stored, *self._keys]

    def parts(self, columns: Sequence[str]) -> list[Callable[[], Iterator[Any]]]:
        """Return readers for runs of row groups, each long enough to be worth a thread."""
        runs, rows = [list[int]()], 0
        for i, size in enumerate(self._groups):
            if rows >= 8 * CHUNK_ROWS:
                runs, rows = [*runs, []], 0
            runs[-1].append(i)
            rows += size
        return [partial(self._frames, run, columns) for run in runs if run]

    def _frames(self, groups: list[int], columns: Sequence[str]) -> Iterator[Any]:
        stored = [name for name in columns if name not in self._keys]
        is_alone = len(self._groups) == 1
        with self._open() as file:
            for batch in file.iter_batches(CHUNK_ROWS, groups, stored, use_threads=is_alone):
                keys = {k: np.full(len(batch), v) for k, v in self._keys.items() if k in columns}
                yield batch_columns(batch) | keys


def _value(text: str) -> Any:
    if text == "__HIVE_DEFAULT_PARTITION__":
        return None
    number = pd.to_numeric(text, errors="coerce")
    return text if np.isnan(number) else number
