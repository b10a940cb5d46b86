"""Changes a tree's files, all or none, and changes them back. Callers hold the tree's lock."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from hotops._vllm_patch import files
from hotops._vllm_patch.backup import Backup, Entry, FileState, digest
from hotops._vllm_patch.files import Contents
from hotops._vllm_patch.request import Request
from hotops._vllm_patch.tree import BACKUP, Tree


@dataclass(frozen=True)
class Change:
    """None stands for no file."""

    current: Contents | None
    wanted: Contents | None


def apply(tree: Tree, changes: Mapping[str, Change], request: Request) -> None:
    earlier = Backup.of(tree)
    if earlier:
        _require_unchanged(tree, earlier.states(tree))
    if not changes and (earlier is None or earlier.request == request):
        return
    _require_writable(tree, changes)

    entries = dict(earlier.entries) if earlier else {}
    for name, change in changes.items():
        entry = entries.get(name, Entry(change.current, frozenset()))
        written = {digest(change.wanted)} if change.wanted else set()
        entries[name] = Entry(entry.original, entry.patched | written)
    folders = frozenset(
        folder for folder in map(_folder_of, changes) if not tree.path(folder).exists()
    )
    backup = Backup(request, entries, folders | earlier.added_folders if earlier else folders)
    record = Change(files.read(tree.path(BACKUP)), Contents(backup.encode()))

    # Undone in reverse, so the backup goes last, and stays if a file cannot be put back.
    begun: list[tuple[str, Change]] = []
    try:
        for name, change in [(BACKUP, record), *changes.items()]:
            begun.append((name, change))
            tree.path(name).parent.mkdir(exist_ok=True)
            files.write(tree.path(name), change.wanted)
    except BaseException:
        for name, change in reversed(begun):
            if files.read(tree.path(name)) != change.current:
                files.write(tree.path(name), change.current)
        _remove_empty(tree, folders)
        raise


def revert(tree: Tree, keep_changed: bool) -> dict[str, FileState]:
    """Returns the state in which it found each file."""
    if (backup := Backup.of(tree)) is None:
        with suppress(OSError):  # A read-only tree has nothing to revert either.
            files.discard_draft(tree.path(BACKUP))
        return {}
    states = backup.states(tree)
    if not keep_changed:
        _require_unchanged(tree, states)
    _require_writable(tree, states)
    for name, state in states.items():
        original = backup.entries[name].original
        # A state speaks of the bytes, so an "original" file may still have another mode.
        if state != "changed since" and files.read(tree.path(name)) != original:
            files.write(tree.path(name), original)
        files.discard_draft(tree.path(name))
    _remove_empty(tree, backup.added_folders)
    files.write(tree.path(BACKUP), None)
    return states


def _folder_of(name: str) -> str:
    return str(PurePosixPath(name).parent)


def _remove_empty(tree: Tree, folders: Iterable[str]) -> None:
    for folder in folders:
        with suppress(OSError):
            tree.path(folder).rmdir()


def _require_unchanged(tree: Tree, states: Mapping[str, FileState]) -> None:
    if changed := [name for name, state in states.items() if state == "changed since"]:
        raise ValueError(
            f"{', '.join(map(tree.from_root, changed))} changed after the patch, so nothing was "
            "touched; `hotops vllm-patch revert --keep-changed` restores only the other files"
        )


def _require_writable(tree: Tree, names: Iterable[str]) -> None:
    for name in [BACKUP, *names]:
        files.require_writable(next(x for x in tree.path(name).parents if x.exists()))
