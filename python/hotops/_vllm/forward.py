"""A decoder's forward pass on hotops' layers."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.forward_context import get_forward_context

from hotops._layers import Batch, Decoder, Past
from hotops._layers.adapters import TokenAdapters
from hotops._tape import TapeRecorder
from hotops._vllm.acceptance import Acceptance
from hotops._vllm.adapters import TokenMapping
from hotops._vllm.backends import Metadata
from hotops._vllm.conventions import Convention
from hotops._vllm.coverage import latent_obstacle
from hotops._vllm.latent_parts import Splitter
from hotops._vllm.pasts import pasts_of, throwaway_past
from hotops._vllm.reading import VllmReader, is_hooked
from hotops._vllm.report import logger
from hotops._vllm.rope import Rope
from hotops._vllm.taps import Taps

# A tape keeps all of its step's activations, and Python's share of a larger step is small.
_MOST_TAPED_SEQUENCES = 8


class _TapedStep(NamedTuple):
    buffers: list[int]
    hidden: Tensor
    positions: Tensor
    result: Tensor
    replay: Callable[[], None]


class FusedForward:
    keepers: list[Any]
    only_ends_are_read = False  # of the step under way; only hotops' runner can tell
    acceptance: Acceptance | None = None  # for delta nets that verify drafts
    taps: Taps | None = None  # for a drafter that reads the inputs of some layers

    def __init__(
        self,
        convention: Convention,
        obstacles: dict[nn.Module, str | None],
        left: Collection[nn.Module],
        reader: type[VllmReader],
    ) -> None:
        self._convention, self._obstacles, self._left = convention, obstacles, set(left)
        self._reader = reader
        self._adapters = TokenAdapters()
        self._splitter = None
        if convention.family.latent_attention and not latent_obstacle(convention.config):
            self._splitter = Splitter(convention.config, self._adapters)
        self._tapes: dict[tuple[int, bool], _TapedStep] = {}
        # A tape cannot repeat an exchange between ranks, nor the Python of vLLM's modules.
        self._may_tape = get_tensor_model_parallel_world_size() == 1 and not left
        self._hooks_seen = RemovableHandle.next_id

    @cached_property
    def decoder(self) -> Decoder:
        """Read again at the first call, when the loader has put the weights where they stay."""
        reader = self._reader(self._convention, self._obstacles)
        reader.token_adapters = self._adapters
        decoder = reader.read_decoder()
        for module in reader.left.keys() - self._left:
            raise RuntimeError(
                f"since it was built, a {type(module).__name__} {reader.left[module]}; "
                "set HOTOPS_DISABLE=1 to run this model on vLLM alone"
            )
        return decoder

    @cached_property
    def _rope(self) -> Rope:
        return self._convention.rope()

    @cached_property
    def _token_mapping(self) -> TokenMapping | None:
        return TokenMapping.of(self._convention.decoder)

    def __call__(self, hidden: Tensor, positions: Tensor, features: Sequence[Tensor]) -> Tensor:
        if self._hooks_seen != RemovableHandle.next_id:
            self._warn_of_late_hooks()
        if self._token_mapping is not None:
            self._adapters.indices = self._token_mapping.indices(len(hidden))
        by_name = get_forward_context().attn_metadata or {}
        if any(keeper and keeper.layer_name not in by_name for keeper in self.keepers):
            return self._measure(hidden, positions)
        metadata = [keeper and by_name[keeper.layer_name] for keeper in self.keepers]
        may_tape = self._may_tape and hidden.is_cpu and len(hidden) <= _MOST_TAPED_SEQUENCES
        if may_tape and self.taps is None and all(group.is_decode for group in metadata):
            return self._taped_step(hidden, positions, features, metadata)
        return self._step(hidden, positions, features, metadata)

    def _warn_of_late_hooks(self) -> None:
        self._hooks_seen = RemovableHandle.next_id
        for name, module in self._convention.decoder.layers.named_modules(prefix="layers"):
            if self._obstacles.get(module, "") is None and is_hooked(module):
                self._obstacles[module] = ""  # Still no obstacle, and not named again.
                logger.warning(
                    "hotops replaced %s before it had hooks, so they do not run; "
                    "set HOTOPS_DISABLE=1 if you need them",
                    name,
                )

    def _layers(
        self, decoder: Decoder, hidden: Tensor, batch: Batch, pasts: Sequence[Past]
    ) -> Tensor:
        norm = decoder.norm or Tensor.detach
        if self.taps is not None:
            return norm(self.taps.run(decoder, hidden, batch, pasts))
        # vLLM's modules take the number of tokens from its context, and adapters go by the row.
        needs_all_rows = self._left or self._adapters.indices is not None
        if not self.only_ends_are_read or batch.cu_seqlens is None or needs_all_rows:
            return norm(decoder(hidden, batch, pasts))
        ends = batch.cu_seqlens[1:].long() - 1
        return hidden.index_copy_(0, ends, norm(decoder.at_ends(hidden, batch, pasts, ends)))

    def _step(
        self,
        hidden: Tensor,
        positions: Tensor,
        features: Sequence[Tensor],
        metadata: Sequence[Metadata | None],
    ) -> Tensor:
        decoder, batch = self.decoder, Batch(*self._rope(positions), image_features=features)
        groups = list(filter(None, metadata))
        if ragged := next((group for group in groups if not group.is_decode), None):
            batch = batch._replace(
                cu_seqlens=ragged.cu_seqlens,
                max_seqlen=ragged.max_seqlen,
                longest_context=ragged.longest_context,
                uniform=any(group.is_uniform for group in groups),
            )
            if self._splitter is not None:
                decoder = self._splitter.split(decoder, batch, metadata)
        pasts = pasts_of(self.keepers, metadata, self.acceptance)
        return self._layers(decoder, hidden, batch, pasts)

    def _measure(self, hidden: Tensor, positions: Tensor) -> Tensor:
        """Runs every op without a cache, so that vLLM sees the memory that a step takes."""
        cu_seqlens = torch.arange(2, device=hidden.device) * len(hidden)
        batch = Batch(*self._rope(positions), cu_seqlens, len(hidden))
        if self._splitter is not None:
            batch = batch._replace(longest_context=self._splitter.most_expanded)
        pasts = [throwaway_past(layer.mixer, hidden) for layer in self.decoder.layers]
        return self._layers(self.decoder, hidden, batch, pasts)

    def _taped_step(
        self,
        hidden: Tensor,
        positions: Tensor,
        features: Sequence[Tensor],
        metadata: Sequence[Metadata],
    ) -> Tensor:
        """What vLLM's CUDA graphs are on a GPU."""
        buffers = self._buffers(metadata, features)
        key = len(hidden), self._adapters.indices is not None
        tape = self._tapes.get(key)
        if tape is not None and tape.buffers == buffers:
            tape.hidden.copy_(hidden)
            tape.positions.copy_(positions)
            tape.replay()
            return tape.result.clone()

        hidden, positions, result = hidden.clone(), positions.clone(), torch.empty_like(hidden)

        def step() -> None:
            result.copy_(self._step(hidden, positions, features, metadata))

        _ = self.decoder, self._rope  # so that the tape does not record their making
        replay = TapeRecorder().run_and_record(step)
        self._tapes[key] = _TapedStep(buffers, hidden, positions, result, replay)
        return result.clone()

    def _buffers(self, metadata: Sequence[Metadata], features: Sequence[Tensor]) -> list[int]:
        """What a step reads in place. A tape keeps that memory, so no address is reused."""
        groups = {id(group): group for group in metadata}.values()
        tensors = [tensor for group in groups for tensor in (*group.pages, group.cu_seqlens)]
        tensors += [self.keepers[0].kv_cache[0], *features]
        return [fact for tensor in tensors for fact in (tensor.data_ptr(), tensor.numel())]
