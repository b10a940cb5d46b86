"""Whole files, written so that a kill leaves the old contents or the new."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

NEW_FILE_MODE = 0o644


@dataclass(frozen=True)
class Contents:
    data: bytes
    mode: int = NEW_FILE_MODE


def read(path: Path) -> Contents | None:
    try:
        return Contents(path.read_bytes(), stat.S_IMODE(path.stat().st_mode))
    except FileNotFoundError:
        return None


def write(path: Path, contents: Contents | None) -> None:
    """None removes the file. Other names of a hard-linked file keep the old contents."""
    discard_draft(path)
    if contents is None:
        path.unlink(missing_ok=True)
    else:
        try:
            _write_draft(path, contents)
            os.replace(_draft_of(path), path)
        finally:
            discard_draft(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def discard_draft(path: Path) -> None:
    _draft_of(path).unlink(missing_ok=True)


def require_writable(folder: Path) -> None:
    """The mode is heeded even by root, whom it would not stop."""
    if not (os.access(folder, os.W_OK) and folder.stat().st_mode & 0o222):
        raise PermissionError(f"{folder} is read-only")


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.hotops-draft")


def _write_draft(path: Path, contents: Contents) -> None:
    with _draft_of(path).open("xb") as draft:
        with suppress(FileNotFoundError, PermissionError):  # Only root can give a file away.
            owner = path.stat()
            os.fchown(draft.fileno(), owner.st_uid, owner.st_gid)
        os.fchmod(draft.fileno(), contents.mode)
        draft.write(contents.data)
        draft.flush()
        os.fsync(draft.fileno())
