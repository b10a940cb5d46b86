"""The objects to which vLLM gives the caches of hotops' mixers."""

from typing import Any

from vllm.model_executor.layers.mamba.abstract import MambaBase

from hotops._layers import Attention, Decoder, DeltaNet
from hotops._layers.reading import mixer_of
from hotops._ops.delta_net import CHECKPOINT_ALIGNMENT
from hotops._vllm import releases
from hotops._vllm.backends import PagedBackend, RecurrentBackend


class StateKeeper(MambaBase):
    """Takes the place of a delta net before the scheduler.

    vLLM's own class would promise it whatever vLLM's kernels can do in this release.
    """

    def __init__(self, module: Any) -> None:
        self._module = module
        self.layer_name = module.prefix

    @property
    def mamba_type(self) -> Any:
        return self._module.mamba_type

    def get_state_shape(self) -> Any:
        return self._module.get_state_shape()

    def get_state_dtype(self) -> Any:
        return self._module.get_state_dtype()

    def get_attn_backend(self) -> type:
        return RecurrentBackend

    def get_cache_checkpoint_alignment(self) -> int | None:
        """With None, the scheduler ends a chunk wherever it needs a state."""
        return CHECKPOINT_ALIGNMENT if releases.installed().stores_checkpoints else None


def install_keepers(decoder: Decoder, layers: list[Any], config: Any) -> list[Any]:
    """One for each layer, or None where the cache stays the business of vLLM's code."""
    keepers, by_name = [], config.compilation_config.static_forward_context
    for (mixer, _), layer in zip(decoder.layers, layers, strict=True):
        keeper = None
        if isinstance(mixer, DeltaNet):
            keeper = StateKeeper(mixer_of(layer))
            by_name[keeper.layer_name] = keeper
        elif isinstance(mixer, Attention) and mixer.latent is not None:
            keeper = mixer_of(layer).mla_attn.mla_attn
            by_name[keeper.layer_name] = keeper
        elif isinstance(mixer, Attention) and mixer.attend is None:
            keeper = mixer_of(layer).attn
            keeper.attn_backend = PagedBackend
        keepers.append(keeper)
    return keepers
