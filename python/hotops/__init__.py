"""Fused C++ and CUDA kernels for the hot path of LLM inference."""

import os as _os
import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

__version__ = "0.1.0"


def _is_the_command() -> bool:
    program, *arguments = _sys.argv or [""]
    if program == "-m":  # Python is still looking for the module that follows this flag.
        program = _sys.orig_argv[-len(arguments) - 1]
    return _os.path.basename(program) == "hotops"


if _TYPE_CHECKING or not _is_the_command():
    from hotops._public import *  # noqa: F403
    from hotops._public import __all__ as __all__
else:
    # `hotops --help` must not wait for torch, and `hotops doctor` must outlive a broken library.
    def __getattr__(name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(_import_module("hotops._public"), name)
