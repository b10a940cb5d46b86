"""Qwen's MTP layer: a decoder whose input joins a token with the state of the one before it."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hotops._layers import Decoder
from hotops._layers.obstacles import require
from hotops._vllm.conventions import Convention
from hotops._vllm.forward import FusedForward
from hotops._vllm.reading import VllmReader
from hotops._vllm.weights import multiply_with_hotops

_INPUT_NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden")  # in the order of `fc`'s columns
_PARTS = ("embed_tokens", *_INPUT_NORMS, "fc", "layers", "norm")
_LAYER_COUNTS = {"mtp_num_hidden_layers", "num_nextn_predict_layers"}


class MtpReader(VllmReader):
    def read_decoder(self) -> Decoder:
        self._unexplained -= _LAYER_COUNTS
        module = self.take(self._convention.decoder)
        for name, child in module.named_children():
            require(
                name in _PARTS or not list(child.parameters()), module, f"has an unknown {name}"
            )
        require(len(module.layers) == 1, module, "has several layers")
        return self.read(module.layers, module.norm)


def mtp_forward(_: nn.Module, convention: Convention, fused: FusedForward) -> Callable[..., Tensor]:
    module, reader = convention.decoder, MtpReader(convention, {})
    norms = [reader.norm(getattr(module, name)) for name in _INPUT_NORMS]

    def forward(
        input_ids: Tensor,
        positions: Tensor,
        hidden_states: Tensor,
        intermediate_tensors: Any = None,  # A drafter is never split into stages.
        inputs_embeds: Tensor | None = None,
        spec_step_idx: int = 0,  # It would choose among several layers.
    ) -> Tensor:
        convention.positions = positions
        if inputs_embeds is None:
            inputs_embeds = module.embed_input_ids(input_ids)
        joined = hidden_states.new_empty(len(hidden_states), 2, hidden_states.shape[1])
        for norm, x, out in zip(
            norms, (inputs_embeds, hidden_states), joined.unbind(1), strict=True
        ):
            norm(x, out=out)
        return fused(module.fc(joined.flatten(1)), positions, ())

    ours, theirs = (list(inspect.signature(x).parameters) for x in (forward, module.forward))
    require(ours == theirs, module, f"takes {', '.join(theirs)}, which hotops does not know")
    multiply_with_hotops(module.fc)  # vLLM's module then gathers the ranks' columns.
    return forward
