"""NumPy arrays as JSON, to the last bit."""

from __future__ import annotations

import base64
import math
import re

import numpy as np

from regformula import limits
from regformula.data.values import Array
from regformula.saving.file import Json

# Little-endian booleans, integers, floats, dates and durations. Bytes never become objects.
_TYPES = re.compile(r"\|[biu]1|<[iuf][248]|<[Mm]8\[(D|s|ms|us|ns)\]")


def is_plain(array: Array) -> bool:
    """Return whether an array can be saved as its bytes."""
    return _TYPES.fullmatch(array.dtype.newbyteorder("<").str) is not None


def write_array(array: Array) -> Json:
    """Return an array's type, shape and bytes. A symmetric matrix keeps its upper triangle."""
    kind = array.dtype.newbyteorder("<")
    fields: Json = {"type": kind.str, "shape": list(array.shape)}
    # BLAS adds in another order for another memory layout, which would change the last bit.
    if array.ndim > 1 and abs(array.strides[0]) < abs(array.strides[-1]):
        fields["order"] = "F"
    is_square = array.ndim == 2 and len(array) == array.shape[1] > 1
    if is_square and array.tobytes() == array.T.tobytes():
        fields["symmetric"] = True
        array = array[np.triu_indices(len(array))]
    return fields | {"bytes": base64.b64encode(array.astype(kind).tobytes()).decode("ascii")}


def read_array(fields: Json) -> Array:
    """Return the array of `write_array`. Nothing is allocated until the bytes match the shape."""
    shape = fields["shape"]
    if not _TYPES.fullmatch(fields["type"]):
        raise ValueError("an array has an unknown type")
    if not all(type(length) is int and 0 <= length <= limits.SAVED_VALUES for length in shape):
        raise ValueError("an array has an impossible shape")
    values = np.frombuffer(base64.b64decode(fields["bytes"], validate=True), fields["type"])
    is_symmetric = fields.get("symmetric", False)
    if len(values) != ((math.prod(shape) + shape[0]) // 2 if is_symmetric else math.prod(shape)):
        raise ValueError("an array's bytes do not match its shape")
    array = np.empty(shape, values.dtype.newbyteorder("="), fields.get("order", "C"))
    if is_symmetric:
        upper = np.triu_indices(len(array))
        array[upper] = array.T[upper] = values
    else:
        array[...] = values.reshape(shape)
    return array
