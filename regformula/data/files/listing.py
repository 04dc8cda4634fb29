"""The files at a path: one, a folder of them, or a glob."""

from __future__ import annotations

import glob
import os
import re
from functools import partial
from pathlib import Path

from regformula.data.stream import changed, reading
from regformula.errors import DataError

# Writers keep their records and leftovers under names such as _SUCCESS, _temporary and .crc, and
# Excel its locks under ~$. People add a README.
_NOT_DATA = re.compile(r"[_.]|~\$|(readme|licen[cs]e)(\.|$)|.*\.md$", re.IGNORECASE)


class FileListing:
    """The files that a path meant when it was first given.

    Attributes
    ----------
    label : str
        The path as it was typed.
    folder : str
        Its longest part that has no pattern.
    paths : list of str
        The files, in natural order: part2 comes before part10.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.label = os.fspath(path)
        self.folder, self._pattern = _split(Path(os.path.abspath(os.path.expanduser(path))))
        self._stamps = self._look()
        self.paths = sorted(self._stamps, key=partial(re.sub, r"\d+", lambda n: n[0].zfill(20)))
        if not self.paths:
            raise DataError(f"There is no file at {self.label!r}.")
        if not any(size for size, _ in self._stamps.values()):
            raise DataError(f"{self.label} is empty (0 bytes). Save or copy it again.")

    def check_unchanged(self) -> None:
        """Raise if a file has been added, removed or written to."""
        if self._look() != self._stamps:
            raise changed(self.label)

    def _look(self) -> dict[str, tuple[int, int]]:
        """Return each file's size and time of change."""
        found = glob.glob(self._pattern, root_dir=self.folder, recursive=True)
        # A file that was named in full is data, whatever its name.
        if found and glob.escape(found[0]) != self._pattern:
            found = [name for name in found if not any(map(_NOT_DATA.match, Path(name).parts))]
        paths = [os.path.join(self.folder, name) for name in found]
        with reading(self.label):
            stats = {path: os.stat(path) for path in paths if os.path.isfile(path)}
        return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}


def _split(path: Path) -> tuple[str, str]:
    """Return a folder, and a pattern for files in it. A name that exists is never a pattern."""
    if os.path.isdir(path):
        return str(path), os.path.join("**", "*")
    if os.path.exists(path):
        return str(path.parent), glob.escape(path.name)
    folder = next(parent for parent in path.parents if os.path.isdir(parent))
    return str(folder), str(path.relative_to(folder))
