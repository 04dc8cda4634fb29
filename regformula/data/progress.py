"""The progress bar of long jobs."""

from __future__ import annotations

import sys
from typing import Any

# Jobs that end sooner, in seconds, show nothing.
_DELAY = 2.0


def progress_bar(title: str, unit: str, total: int | None, is_wanted: bool = True) -> Any:
    """Return a tqdm bar that appears once a job proves long, and is cleared at its end."""
    from tqdm import tqdm

    options = {"unit": f" {unit}", "unit_scale": unit == "rows", "delay": _DELAY, "leave": False}
    # A program with no console, such as pythonw, has no stderr.
    is_shown = is_wanted and sys.stderr is not None
    return tqdm(desc=title, total=total, disable=not is_shown, **options)
