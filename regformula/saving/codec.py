"""Values as JSON and back. Only what is on the allow-list can be written, or built.

A JSON array is a tuple. Any other value that JSON lacks is an object with one tag, as in
``{"range": [0, 3]}``. A value that occurs again has an ``"id"``, and is then ``{"ref": id}``.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from regformula import limits
from regformula.errors import Error
from regformula.expressions.nodes import Function
from regformula.records import NAMED, RECORD_OF, RECORDS
from regformula.saving import arrays, fields
from regformula.saving.file import Json
from regformula.saving.functions import Functions, name_of
from regformula.saving.values import CONVERSIONS


class Writer:
    """Turns one model into JSON."""

    def __init__(self) -> None:
        # Holding each value keeps Python from giving its id() to another.
        self._written: dict[int, tuple[object, Json]] = {}
        self._shared = 0

    def write(self, value: Any) -> Json:
        """Return the JSON of a value."""
        if value is None or type(value) in (bool, int):
            return value
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        if type(value) is tuple:
            return [self.write(item) for item in value]
        if isinstance(value, (float, range)) or (isinstance(value, (list, dict)) and not value):
            return self._tagged(value)
        if id(value) not in self._written:
            self._written[id(value)] = value, self._tagged(value)
            return self._written[id(value)][1]
        first = self._written[id(value)][1]
        if "id" not in first:
            first["id"] = self._shared
            self._shared += 1
        return {"ref": first["id"]}

    def _tagged(self, value: Any) -> Json:
        if record := RECORD_OF.get(type(value)):
            return {record.tag: self._by_name(fields.fields_of(record, value))}
        if type(value) is dict and all(type(key) is str for key in value):
            return {"map": self._by_name(value)}
        if isinstance(value, np.ndarray) and arrays.is_plain(value):
            return {"array": arrays.write_array(value)}
        if isinstance(value, Function):
            return {"function": self.write(name_of(value))}
        for tag, conversion in CONVERSIONS.items():
            if isinstance(value, conversion.kind):
                return {tag: self.write(conversion.parts(value))}
        for tag, item in NAMED.items():
            if item is value:
                return {"named": tag}
        name = getattr(value, "__name__", type(value).__name__)
        raise Error(
            f"This fit cannot be saved: it needs {name}, and a saved model holds no code. "
            "Save the numbers of tidy() and cov_params() instead."
        )

    def _by_name(self, values: dict[str, Any]) -> Json:
        return {name: self.write(value) for name, value in values.items()}


class Reader:
    """Builds one model from JSON. What is malformed raises one of Python's own errors."""

    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._shared: dict[int, tuple[Any, int]] = {}
        # A shared value counts each time, or a short file could unfold into a vast expression.
        self._count = 0

    def read(self, data: Json, depth: int = 0) -> Any:
        """Return the value of some JSON."""
        if depth > limits.SAVED_NESTING:
            raise ValueError(f"it is nested more than {limits.SAVED_NESTING} deep")
        if not isinstance(data, (list, dict)):
            return data
        self._spend(1)
        if isinstance(data, list):
            return tuple([self.read(item, depth + 1) for item in data])
        # An upgrade leaves a shared value in each place where it occurs.
        if data.keys() == {"ref"} or data.get("id") in self._shared:
            value, count = self._shared[data["ref"] if "ref" in data else data["id"]]
            self._spend(count)
            return value
        before = self._count
        [tag] = data.keys() - {"id"}
        value = self._tagged(tag, data[tag], depth + 1)
        if "id" in data:
            self._shared[data["id"]] = value, self._count - before + 1
        return value

    def _spend(self, count: int) -> None:
        self._count += count
        if self._count > limits.SAVED_VALUES:
            raise ValueError(f"it unfolds into more than {limits.SAVED_VALUES:,} values")

    def _tagged(self, tag: str, content: Json, depth: int) -> Any:
        if tag in RECORDS or tag == "map":
            values = {name: self.read(item, depth) for name, item in content.items()}
            return values if tag == "map" else fields.build(RECORDS[tag], values)
        if tag == "array":
            return arrays.read_array(content)
        if tag == "function":
            return self._functions.find(*self.read(content, depth))
        if tag in CONVERSIONS:
            return CONVERSIONS[tag].make(*self.read(content, depth))
        if tag == "named" and content in NAMED:
            return NAMED[content]
        unknown = str(content) if tag == "named" else tag
        raise ValueError(f"{unknown[:50]!r} is unknown to this version of regformula")
