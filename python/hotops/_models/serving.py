"""Runs transformers' own OpenAI-compatible server, and patches the model that it loads."""

import gc
import logging
import sys
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

from hotops._loading.assembly import Checkpoint
from hotops._loading.routes import load_packed, open_checkpoint
from hotops._models.adapters import base_of, is_adapter, tokenizer_of
from hotops._models.loading import load_checkpoint, loading, patch_notes, require_patch

# Newer releases pickle a ModelLoader into a process of its own, which then imports this module.
_LOADER = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"
_Loader: Any = getattr(model_manager, _LOADER)


class UnservableModelError(ValueError):
    """Leaves the model's process as the text of a RuntimeError, which starts with this name."""


class ModelRequest(NamedTuple):
    name: str
    device: str
    dtype: str
    quantize: str | None


class _PatchingLoader(_Loader):  # type: ignore[misc]
    """The server has one model, so the names that it passes are not needed."""

    request: ModelRequest

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.request = type(self).request  # so that it is pickled too
        super().__init__(*args, **kwargs)

    def _checkpoint(self) -> Checkpoint | None:
        """None if the weights are plain, and transformers loads them."""
        with loading(self.request.name):
            return open_checkpoint(base_of(self.request.name), self.request.quantize)

    def load_config(self, *args: Any, **kwargs: Any) -> Any:
        if (checkpoint := self._checkpoint()) is None:
            if is_adapter(self.request.name):
                return super().load_config(base_of(self.request.name))
            return super().load_config(*args, **kwargs)
        derived = transformers.GenerationConfig.from_model_config(checkpoint.config)
        return checkpoint.config, checkpoint.generation_config() or derived

    def load_processor(self, *args: Any, **kwargs: Any) -> Any:
        return self._own_tokenizer() or super().load_processor(*args, **kwargs)

    def _load_processor(self, *args: Any, **kwargs: Any) -> Any:
        """What transformers 5.17 calls it."""
        return self._own_tokenizer() or super()._load_processor(*args, **kwargs)

    def _own_tokenizer(self) -> Any:
        """None where the server finds it by itself."""
        name, checkpoint = self.request.name, self._checkpoint()
        source = tokenizer_of(name)
        if is_adapter(name) and (source == name or checkpoint is None):
            return transformers.AutoTokenizer.from_pretrained(source)
        return checkpoint.tokenizer() if checkpoint else None

    def _load_model(self, *args: Any, **kwargs: Any) -> Any:
        name, device, dtype, quantize = self.request
        try:
            checkpoint = self._checkpoint()
            with loading(name):
                if is_adapter(name):
                    model = load_checkpoint(name, torch.device(device), dtype, quantize)
                elif checkpoint is None:
                    model = super()._load_model(*args, **kwargs)
                else:
                    options = {"dtype": dtype, "device_map": device}
                    model = load_packed(checkpoint, quantize, None, options)
            report = require_patch(model)
        except ValueError as error:
            logging.getLogger(model_manager.__name__).addFilter(_is_unexplained)
            raise UnservableModelError(error) from error
        blocks = ", ".join(f"{count} {kind}" for kind, count in report.replaced.items())
        print(
            f"hotops runs these blocks: {blocks}", *patch_notes(report), sep="\n", file=sys.stderr
        )
        return model


def _is_unexplained(record: logging.LogRecord) -> bool:
    """Keeps the traceback of a user's mistake out of the server's log."""
    return not (record.exc_info and record.exc_info[0] is UnservableModelError)


def run_server(request: ModelRequest, host: str, port: int) -> None:
    """Returns when the server has stopped."""
    if not hasattr(_Loader, "_load_model"):
        raise ImportError(
            f"hotops cannot patch the server of transformers {transformers.__version__}; "
            "it is tested with 5.17 and 5.27"
        )
    _PatchingLoader.request = request
    with mock.patch.object(model_manager, _LOADER, _PatchingLoader):
        try:
            Serve(request.name, host=host, port=port, device=request.device, dtype=request.dtype)
        except RuntimeError as error:
            kind, _, cause = str(error).partition(": ")
            if kind == UnservableModelError.__name__:
                raise UnservableModelError(cause) from error
            raise
        finally:
            # After Ctrl-C the server leaves all objects frozen, and triton reports them as leaks.
            gc.unfreeze()
