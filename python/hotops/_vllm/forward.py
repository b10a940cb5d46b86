"""A decoder's forward pass on hotops' layers."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.forward_context import get_forward_context

from hotops._layers import Batch
from hotops._tape import TapeRecorder
from hotops._vllm.backends import Metadata
from hotops._vllm.pasts import Past, pasts_of, throwaway_past
from hotops._vllm.reading import Decoder, read_decoder
from hotops._vllm.rope import Rope

# A tape keeps all of its step's activations, and Python's share of a larger step is small.
_MOST_TAPED_SEQUENCES = 8


class _TapedStep(NamedTuple):
    buffers: list[int]
    hidden: Tensor
    positions: Tensor
    result: Tensor
    replay: Callable[[], None]


class FusedForward:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._tapes: dict[int, _TapedStep] = {}
        # A tape cannot repeat an exchange between ranks.
        self._may_tape = get_tensor_model_parallel_world_size() == 1

    @cached_property
    def _decoder(self) -> Decoder:
        """Read at the first call, when the loader has put the weights where they stay."""
        return read_decoder(self._module)

    @cached_property
    def _rope(self) -> Rope:
        return Rope(self._decoder.ropes)

    @cached_property
    def _names(self) -> list[str]:
        keepers = self._decoder.keepers
        return [getattr(keeper, "layer_name", None) or keeper.prefix for keeper in keepers]

    def __call__(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: Tensor | None = None,
        t_cond: None = None,  # Mistral passes it on, for the sake of a speech model
    ) -> Tensor:
        if inputs_embeds is not None:
            hidden = inputs_embeds.clone()
        else:
            hidden = self._module.embed_input_ids(input_ids)
            positions = positions if positions.ndim == 1 else positions[0]  # Text has one axis.
        by_name = get_forward_context().attn_metadata
        if by_name is None:
            return self._measure(hidden, positions)
        metadata = [by_name[name] for name in self._names]
        is_small_decode = metadata[0].is_decode and len(hidden) <= _MOST_TAPED_SEQUENCES
        if is_small_decode and hidden.is_cpu and self._may_tape:
            return self._taped_step(hidden, positions, metadata)
        return self._step(hidden, positions, metadata)

    def _layers(self, hidden: Tensor, batch: Batch, pasts: Sequence[Past]) -> Tensor:
        for layer, past in zip(self._decoder.layers, pasts, strict=True):
            hidden = layer(hidden, batch, past)
        return self._decoder.norm(hidden)

    def _step(self, hidden: Tensor, positions: Tensor, metadata: Sequence[Metadata]) -> Tensor:
        first = metadata[0]
        cu_seqlens = None if first.is_decode else first.cu_seqlens
        batch = Batch(*self._rope(positions), cu_seqlens, first.max_seqlen)
        return self._layers(hidden, batch, pasts_of(self._decoder.keepers, metadata))

    def _measure(self, hidden: Tensor, positions: Tensor) -> Tensor:
        """Runs every op without a cache, so that vLLM sees the memory that a step takes."""
        cu_seqlens = torch.arange(2, device=hidden.device) * len(hidden)
        batch = Batch(*self._rope(positions), cu_seqlens, len(hidden))
        pasts = [throwaway_past(layer.mixer, hidden) for layer in self._decoder.layers]
        return self._layers(hidden, batch, pasts)

    def _taped_step(
        self, hidden: Tensor, positions: Tensor, metadata: Sequence[Metadata]
    ) -> Tensor:
        """What vLLM's CUDA graphs are on a GPU."""
        buffers = self._buffers(metadata)
        tape = self._tapes.get(len(hidden))
        if tape is not None and tape.buffers == buffers:
            tape.hidden.copy_(hidden)
            tape.positions.copy_(positions)
            tape.replay()
            return tape.result.clone()

        hidden, positions, result = hidden.clone(), positions.clone(), torch.empty_like(hidden)

        def step() -> None:
            result.copy_(self._step(hidden, positions, metadata))

        replay = TapeRecorder().run_and_record(step)
        self._tapes[len(hidden)] = _TapedStep(buffers, hidden, positions, result, replay)
        return result.clone()

    def _buffers(self, metadata: Sequence[Metadata]) -> list[int]:
        """Where a step reads its past. A tape keeps that memory, so no address is reused."""
        groups = {id(group): group for group in metadata}.values()
        tensors = [tensor for group in groups for tensor in (*group.pages, group.cu_seqlens)]
        tensors.append(self._decoder.keepers[0].kv_cache[0])
        return [fact for tensor in tensors for fact in (tensor.data_ptr(), tensor.numel())]
