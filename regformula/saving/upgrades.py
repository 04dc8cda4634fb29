"""Bring the JSON of an older file up to date, so that the classes are free to change.

A file names each record by its tag, and each field by its name in the class. So:

- Moving or renaming a class, a function or a module needs nothing here.
- A new field needs nothing, if its default is right for the older files.
- Any other change to a record is one line in the last of the `STEPS`, such as
  ``RenameField("layout", "centres", "centers")``.

A step that has been released never changes. The first change after a release starts a new one,
and raises `VERSION`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from regformula import limits
from regformula.saving.file import VERSION, Json


@dataclass(frozen=True)
class RenameTag:
    """A record has another tag. The changes after this one use the new tag."""

    tag: str
    new: str

    def apply(self, value: Json) -> None:
        """Change a tagged value in place."""
        value[self.new] = value.pop(self.tag)


@dataclass(frozen=True)
class RenameField:
    """A field has another name."""

    tag: str
    old: str
    new: str

    def apply(self, value: Json) -> None:
        """Change a tagged value in place. A field at its default may have been omitted."""
        fields = value[self.tag]
        if self.old in fields:
            fields[self.new] = fields.pop(self.old)


@dataclass(frozen=True)
class DropField:
    """A field is gone."""

    tag: str
    name: str

    def apply(self, value: Json) -> None:
        """Change a tagged value in place."""
        value[self.tag].pop(self.name, None)


@dataclass(frozen=True)
class Rewrite:
    """Any other change: a function from a record's fields, as JSON, to its new ones.

    The values within them are up to date already. For a field whose default is wrong for older
    files: ``Rewrite("tally", lambda fields: {"is_weighted": False} | fields)``.
    """

    tag: str
    function: Callable[[Json], Json]

    def apply(self, value: Json) -> None:
        """Change a tagged value in place."""
        value[self.tag] = self.function(value[self.tag])


Change: TypeAlias = RenameTag | RenameField | DropField | Rewrite


def _settings_as_fields(fit: Json) -> Json:
    """Take a fit's settings out of its capabilities. Of two of a kind, the first counts."""
    tags = {"conventions", "own-covariance", "focus", "by-outcome", "left-sides"}
    found: Json = {}
    capabilities = []
    for item in fit["capabilities"]:
        if tags & item.keys():
            found = item | found
        elif item.get("withheld", {}).get("kind", {}).get("named") != "can.comparable":
            capabilities.append(item)
    conventions = found.get("conventions", {}) | found.get("by-outcome", {})
    if sides := found.get("left-sides"):
        conventions["left_sides"] = sides["labels"]
        conventions["has_intercept_on_left"] = not sides["with_intercept"]
    own = found.get("own-covariance")
    return fit | {
        "capabilities": capabilities,
        "conventions": {"conventions": conventions},
        "own_covariance": own and {"own-covariance": own},
        "focus": found.get("focus", {}).get("labels", []),
    }


# The changes, in order, that take a file of each version to the next.
STEPS: dict[int, list[Change]] = {
    1: [
        Rewrite("fit", _settings_as_fields),
    ],
}


def upgrade(fit: Json, version: int) -> Json:
    """Return the JSON of a fit as today's classes read it, given its file's version."""
    for step in range(version, VERSION):
        fit = changed(fit, STEPS[step])
    return fit


def changed(fit: Json, changes: Sequence[Change]) -> Json:
    """Return some JSON after one step.

    Each ``{"ref": id}`` becomes the value that it refers to, which keeps its ``"id"``. So a change
    can look into a shared value, and may drop or move the place where it first occurs.
    """
    shared: dict[int, Json] = {}

    def visit(data: Json, depth: int) -> Json:
        if depth > limits.SAVED_NESTING:
            raise ValueError(f"it is nested more than {limits.SAVED_NESTING} deep")
        if isinstance(data, list):
            return [visit(item, depth + 1) for item in data]
        if not isinstance(data, dict):
            return data
        if data.keys() == {"ref"}:
            return shared[data["ref"]]
        if data.get("id") in shared:
            return shared[data["id"]]
        [tag] = data.keys() - {"id"}
        value: Json = dict(data)
        if isinstance(content := data[tag], dict):
            # These keys name fields or the user's columns, and are never tags.
            value[tag] = {name: visit(item, depth + 1) for name, item in content.items()}
        else:
            value[tag] = visit(content, depth + 1)
        for change in changes:
            if change.tag in value:
                change.apply(value)
        if "id" in value:
            shared[value["id"]] = value
        return value

    return visit(fit, 0)
