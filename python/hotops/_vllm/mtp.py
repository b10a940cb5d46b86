"""Qwen's MTP layer: a decoder whose input joins a token with the state of the one before it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from hotops._layers import Decoder
from hotops._layers.obstacles import require
from hotops._packed import PackedWeight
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


class _RoundedHead:
    """Gives a drafter a rounded copy of this rank's share of the head, which is the target's."""

    def __init__(self, drafter: Any) -> None:
        self._drafter = drafter
        self.weight: PackedWeight | None = None

    def refresh(self) -> None:
        from hotops._loading.draft_head import DraftHead, pays_to_round, rounded_head

        head, processor = self._drafter.lm_head, self._drafter.logits_processor
        # LoRA wraps a head, and some of vLLM's quantisations give its weight another name.
        is_plain = isinstance(head, VocabParallelEmbedding) and hasattr(head, "weight")
        if not is_plain or not pays_to_round(head.weight):
            return
        if processor.head_dtype in (None, head.weight.dtype):
            self.weight = rounded_head(head.weight, self.weight)
        if self.weight is not None:
            # vLLM then gathers the ranks' columns.
            processor._apply_head = lambda _, x, bias: DraftHead(head.weight, bias, self.weight)(x)


@functools.cache  # so that it happens once
def _round_heads_when_loaded() -> None:
    """By then the drafter has the target's head, and vLLM still counts memory as weights."""
    from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

    finish_loading = MTPSpeculator.free_unused_weights

    def finish_and_round(speculator: Any, target: nn.Module) -> None:
        finish_loading(speculator, target)
        if head := getattr(speculator.model, "hotops_head", None):
            head.refresh()

    MTPSpeculator.free_unused_weights = finish_and_round


def mtp_forward(model: Any, convention: Convention, fused: FusedForward) -> Callable[..., Tensor]:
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
    model.hotops_head = _RoundedHead(model)
    model.refresh_derived_weights = model.hotops_head.refresh  # vLLM calls it after new weights.
    _round_heads_when_loaded()
    return forward
