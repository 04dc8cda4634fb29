"""The envelope of a saved model: one JSON object with a format, a version and a checksum."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any, TypeAlias

from regformula import limits
from regformula.errors import Error

FORMAT = "regformula"
# That of new files. `regformula.saving.upgrades` has a step from each earlier one.
VERSION = 2

Json: TypeAlias = Any
FilePath: TypeAlias = str | os.PathLike[str]


def checksum(model: Json) -> str:
    """Return the SHA-256 of a model's JSON, which does not depend on the file's spacing."""
    return hashlib.sha256(_compact(model)).hexdigest()


def _compact(value: Json) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode("ascii")


def write(model: Json, path: FilePath) -> None:
    """Write a model in its envelope."""
    envelope = {"format": FORMAT, "version": VERSION, "sha256": checksum(model), "model": model}
    content = _compact(envelope)
    if len(content) > limits.SAVED_BYTES:
        raise Error(
            f"The saved model would pass the limit of {limits.SAVED_BYTES:,} bytes. "
            "Absorb fewer levels, or fit fewer columns."
        )
    replace_file(path, content)


def replace_file(path: FilePath, content: bytes) -> None:
    """Write beside a file and then rename, so that a failure leaves the old one whole."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if target.exists() and not target.is_file():
        raise Error(f"Cannot write {os.fspath(path)!r}: it is a folder or a device, not a file.")
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        stream = draft.open("xb")
        try:
            with stream:
                if target.exists():
                    shutil.copymode(target, draft)
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"Cannot write {os.fspath(path)!r}: {error.strerror or error}.") from error


def read(path: FilePath) -> tuple[Json, int]:
    """Return the model in a file and its version, after checking its envelope."""
    name = repr(os.fspath(path))
    try:
        with open(os.path.expanduser(path), "rb") as stream:
            content = stream.read(limits.SAVED_BYTES + 1)
    except OSError as error:
        raise Error(f"Cannot read {name}: {error.strerror or error}.") from error
    if len(content) > limits.SAVED_BYTES:
        raise Error(f"{name} is larger than the limit of {limits.SAVED_BYTES:,} bytes for a model.")
    try:
        envelope = json.loads(content)
        is_ours = isinstance(envelope, dict) and envelope.get("format") == FORMAT
        found = checksum(envelope.get("model")) if is_ours else None
    except RecursionError:
        raise Error(f"{name} is nested too deeply to be a saved model.") from None
    except ValueError:
        raise Error(
            f"{name} is truncated, or is not JSON. rf.load reads only what save() wrote."
        ) from None
    if not is_ours:
        raise Error(f"{name} is not a saved model. rf.load reads only what save() wrote.")
    version = envelope.get("version")
    if type(version) is int and version > VERSION:
        raise Error(
            f"{name} has format version {version}, which is newer than the version {VERSION} "
            "that this regformula reads. Upgrade regformula."
        )
    is_whole = envelope.keys() == {"format", "version", "sha256", "model"}
    if not is_whole or type(version) is not int or version < 1 or envelope["sha256"] != found:
        raise Error(
            f"{name} was edited or damaged after it was saved: its version or checksum is wrong. "
            "Restore the file, or fit and save the model again."
        )
    return envelope["model"], version
