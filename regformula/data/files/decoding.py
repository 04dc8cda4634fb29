"""The text of a file, a piece at a time."""

from __future__ import annotations

import bz2
import gzip
import lzma
import os
from collections.abc import Callable, Generator
from typing import Any

from charset_normalizer import from_bytes

from regformula.errors import DataError

# Parsing takes about ten times a piece's size, in each of the threads.
_PIECE_BYTES = 2**21
# So much of a file's start shows its encoding.
_SAMPLE_BYTES = 2**23
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_ENCODINGS = {"utf_8": "UTF-8", "utf_16": "UTF-16", "cp1252": "Windows-1252"}


def decoded(path: str, note: Callable[[str], None]) -> Generator[str, None, None]:
    """Yield a file's text with plain line ends, and note its encoding if that is not UTF-8."""
    opened = DECOMPRESSORS.get(os.path.splitext(path)[1].lower(), open)
    with opened(path, "rb") as file:
        sample = file.read(_SAMPLE_BYTES)
        while not sample[-1:].isascii() and (rest_of_character := file.read(2)):
            sample += rest_of_character
    # A table is no prose, so only one character is judged by its looks. All must decode.
    match = from_bytes(
        sample, steps=1, chunk_size=1, cp_isolation=list(_ENCODINGS), preemptive_behaviour=False
    ).best()
    encoding = match.encoding if match else "utf_8"
    if encoding != "utf_8":
        note(_ENCODINGS[encoding])
    try:
        with opened(path, "rt", encoding=encoding) as file:
            while text := file.read(_PIECE_BYTES):
                # pandas would end a cell at a NUL, with which fixed-width exports pad their text.
                yield text.replace("\0", "").replace("\ufeff", "")
    except UnicodeError:
        raise DataError(f"{path} is not all in {_ENCODINGS[encoding]}. Save it as UTF-8.") from None
