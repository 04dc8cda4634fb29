"""The text of a file, a piece at a time."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import os
from collections.abc import Callable, Generator
from typing import Any

from regformula.errors import DataError

# Parsing takes about ten times a piece's size, in each of the threads.
_PIECE_BYTES = 2**21
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_ENCODINGS = {"utf_8": "UTF-8", "utf_16": "UTF-16", "cp1252": "Windows-1252"}


def decoded(path: str, note: Callable[[str], None]) -> Generator[str, None, None]:
    """Yield a file's text with plain line ends, and note its encoding if that is not UTF-8."""
    encoding, decoder = "", codecs.getincrementaldecoder("ascii")()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    with DECOMPRESSORS.get(os.path.splitext(path)[1].lower(), open)(path, "rb") as file:
        while data := file.read(_PIECE_BYTES):
            # ASCII is the same in all encodings, so the first other piece is the one to ask about.
            if not encoding and not data.isascii():
                while data[-1] > 127 and (rest_of_character := file.read(2)):
                    data += rest_of_character
                encoding = _encoding(data, path)
                decoder = codecs.getincrementaldecoder(encoding)()
                if encoding != "utf_8":
                    note(_ENCODINGS[encoding])
            text = line_ends.decode(decoder.decode(data))
            # pandas would end a cell at a NUL, with which fixed-width exports pad their text.
            for invisible in ("\0", "\ufeff"):
                text = text.replace(invisible, "") if invisible in text else text
            yield text
    yield line_ends.decode(decoder.decode(b"", final=True), final=True)


def _encoding(data: bytes, path: str) -> str:
    from charset_normalizer import from_bytes

    # A table is no prose, so only one character is judged by its looks. All must decode.
    match = from_bytes(
        data, steps=1, chunk_size=1, cp_isolation=list(_ENCODINGS), preemptive_behaviour=False
    ).best()
    if match is None:
        raise DataError(f"{path} is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return match.encoding
