"""One file or folder for each model: the function that users call, and its estimator."""

import importlib
import pkgutil


def import_all() -> None:
    """Import every model, so that each has declared what its saved fits may hold."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
