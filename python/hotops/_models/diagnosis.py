"""Why a model did not load. The libraries' own errors seldom name the file at fault."""

import copy
import difflib
import json
import os
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from safetensors import SafetensorError, safe_open

from hotops._models.adapters import is_adapter


def diagnose(name: str, error: Exception) -> str:
    if os.path.exists(name):
        return _damage(Path(name)) or _first_line(error)
    if name.lower().endswith(".gguf"):
        is_local = Path(name).parent.is_dir() or name.count("/") < 2
        return "there is no such file" if is_local else _first_line(error)
    if not _is_hub_name(name):
        return f"there is no such folder{_suggestion(name)}"
    if isinstance(error, OSError):
        return f"there is no such folder{_suggestion(name)}; from the Hub: {_first_line(error)}"
    return _first_line(error)


def _first_line(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "its JSON is nested too deeply"
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def _suggestion(name: str) -> str:
    path = Path(name)
    folders = {folder.name: folder for folder in path.parent.glob("*/")}
    close = difflib.get_close_matches(path.name, folders, n=1, cutoff=0.75)
    return f" (did you mean {str(folders[close[0]])!r}?)" if close else ""


def _damage(path: Path) -> str | None:
    """The first of a checkpoint's files that does not open, and why."""
    if path.is_dir() and not ((path / "config.json").exists() or is_adapter(str(path))):
        return "it has no config.json"
    files = [*path.glob("*.json"), *path.glob("*.safetensors")] if path.is_dir() else [path]
    for file in sorted(files):
        try:
            if file.suffix == ".safetensors":
                safe_open(file, "pt")
            elif file.suffix == ".json":
                # transformers copies a config, which takes more of the stack than parsing it.
                copy.deepcopy(json.loads(file.read_text(encoding="utf-8")))
        except (OSError, ValueError, RecursionError, SafetensorError) as error:
            return f"{file} does not open: {_first_line(error)}"
    return None
