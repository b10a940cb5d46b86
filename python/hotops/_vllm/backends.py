"""The back ends of attention and the delta net.

Their metadata is vLLM's own persistent buffers, handed on as they are. So building it launches
nothing but the upload of checkpoints, and whatever is derived from it is part of the step's graph.
"""

import inspect
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)

from hotops._layers import Pages
from hotops._ops.attention import flash_attn_with_block_tables
from hotops._ops.cache import reshape_and_cache
from hotops._vllm import releases
from hotops._vllm.coverage import FP8_CACHES

NULL_BLOCK = 0  # vLLM gives it to the rows that pad a batch

_Class = TypeVar("_Class", bound=type)


def _inheriting_no_capability(cls: _Class) -> _Class:
    """Denies each `supports_` flag or query that the class does not answer itself."""
    for name, member in inspect.getmembers(cls):
        if name.startswith("supports_") and name not in vars(cls):
            if isinstance(member, bool):
                setattr(cls, name, False)
            elif callable(member) and not inspect.signature(member).parameters:
                setattr(cls, name, staticmethod(lambda: False))
    return cls


# States to be stored part-way through a prefill. By sequence: after how many new tokens, and where.
Cuts = dict[int, tuple[int, int]]


class Metadata(NamedTuple):
    pages: Pages
    cu_seqlens: Tensor
    max_seqlen: int
    is_decode: bool  # each row is a sequence
    block_size: int
    longest_context: int
    checkpoints: Tensor | None = None
    is_uniform: bool = False  # a delta net verifies drafts, and as many for each sequence
    # `cu_seqlens`, and bounds on `seq_lens`. None in a graph that must serve any batch.
    on_host: tuple[Tensor, Tensor] | None = None


@_inheriting_no_capability
class MetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True  # Then one graph makes all later drafts.

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        graphs = self.vllm_config.compilation_config.cudagraph_mode
        self.graphs_serve_any_batch = graphs.mixed_mode().has_full_cudagraphs()
        self._unsupported = releases.unsupported_fields()

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Metadata:
        common = common_attn_metadata
        for name, default in self._unsupported.items():
            if getattr(common, name) is not default:
                raise NotImplementedError(
                    f"vLLM set {name} in a batch's metadata, which hotops does not follow; "
                    "set HOTOPS_DISABLE=1 to run this model on vLLM alone"
                )
        tokens = common.num_actual_tokens
        longest = tokens if self.graphs_serve_any_batch else common.max_query_len
        return Metadata(
            Pages(common.slot_mapping, common.block_table_tensor, common.seq_lens),
            common.query_start_loc,
            longest,
            longest == 1 and tokens == common.num_reqs,
            self.kv_cache_spec.block_size,
            0 if self.graphs_serve_any_batch else common.max_seq_len,
        )

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """The drafter has already advanced the buffers that it consists of."""


class _LatentMetadataBuilder(MetadataBuilder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Metadata:
        common, metadata = common_attn_metadata, super().build(0, common_attn_metadata)
        most_captured = self.vllm_config.compilation_config.max_cudagraph_capture_size
        if self.graphs_serve_any_batch and common.num_actual_tokens <= most_captured:
            return metadata
        return metadata._replace(
            on_host=(common.query_start_loc_cpu, common.seq_lens_cpu_upper_bound)
        )


class _StateMetadataBuilder(MetadataBuilder):
    # Only hotops' runner captures other batches, since vLLM's own is untested with them.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    _cuts: Cuts | None = None  # those in `_table`

    @cached_property
    def _table(self) -> Tensor:
        """Not made with the cache, whose memory an engine discards when it sleeps."""
        rows = self.vllm_config.scheduler_config.max_num_seqs
        with torch.inference_mode(False):
            return torch.zeros(rows, 2, dtype=torch.int64, device=self.device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Metadata:
        metadata = super().build(common_prefix_len, common_attn_metadata)
        if self.vllm_config.speculative_config is not None:
            is_uniform = self._is_uniform(common_attn_metadata)
            is_decode = metadata.is_decode and is_uniform  # A prompt of one token is not verified.
            metadata = metadata._replace(is_decode=is_decode, is_uniform=is_uniform)
        cuts = releases.checkpoints_in(common_attn_metadata)
        if cuts or self._cuts:
            self._upload(cuts or {})
        if cuts or self.graphs_serve_any_batch:
            return metadata._replace(checkpoints=self._table[: len(metadata.pages.block_tables)])
        return metadata

    def _is_uniform(self, common: Any) -> bool:
        return not (
            self.graphs_serve_any_batch
            or common.max_query_len > self.vllm_config.uniform_decode_query_len
            or common.num_actual_tokens != common.num_reqs * common.max_query_len
            or common.is_prefilling.any()
        )

    def _upload(self, cuts: Cuts) -> None:
        rows = [cuts.get(row, (0, 0)) for row in range(len(self._table))]
        self._table.copy_(torch.tensor(rows, pin_memory=self._table.is_cuda), non_blocking=True)
        self._cuts = dict(cuts)


def keys_and_values(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of `[blocks, heads, block_size, 2 * D]`, in the ops' order of axes."""
    if cache.dtype == torch.uint8:  # That is how vLLM stores FP8.
        cache = cache.view(torch.float8_e4m3fn)
    keys, values = cache.transpose(1, 2).chunk(2, dim=-1)
    return keys, values


def cache_scales(layer: Any) -> tuple[float, float]:
    """Of keys and of values. A layer may hold its checkpoint's even with a 16-bit cache."""
    if layer.kv_cache_dtype not in FP8_CACHES:
        return 1.0, 1.0
    return layer._k_scale_float, layer._v_scale_float


class PagedAttention(AttentionImpl):
    """Attention alone, for a model that keeps vLLM's layers."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if attn_type != "decoder" or kv_cache_dtype not in PagedBackend.supported_kv_cache_dtypes:
            raise NotImplementedError(
                f"hotops has no {attn_type} attention over a cache of dtype {kv_cache_dtype}"
            )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = scale, kv_cache_dtype
        self.logits_soft_cap, self.alibi_slopes = logits_soft_cap or 0.0, alibi_slopes
        self._owns_cache = kv_sharing_target_layer_name is None
        self._options: dict[str, Any] = {
            "window_left": -1 if sliding_window is None else sliding_window - 1,
            "alibi_slopes": alibi_slopes and torch.tensor(alibi_slopes, dtype=torch.float32),
            "sinks": sinks,
        }

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()
        (slots, block_tables, seq_lens), cu_seqlens, max_seqlen, *_rest = attn_metadata
        caches = keys_and_values(kv_cache)
        k_scale, v_scale = cache_scales(layer)
        if self._owns_cache:
            new = key[: len(slots)], value[: len(slots)]
            reshape_and_cache(*new, *caches, slots, k_scale=k_scale, v_scale=v_scale)
        flash_attn_with_block_tables(
            query,
            *caches,
            block_tables,
            cu_seqlens,
            seq_lens,
            max_seqlen,
            max_seqlen_k=attn_metadata.longest_context,
            scale=self.scale,
            softcap=self.logits_soft_cap,
            out=output,
            k_scale=k_scale,
            v_scale=v_scale,
            **self._options,
        )
        return output


@_inheriting_no_capability
class PagedBackend(AttentionBackend):
    supported_dtypes = (torch.bfloat16, torch.float16, torch.float32)
    supported_kv_cache_dtypes = ("auto", *FP8_CACHES)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type:
        return MetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any) -> list[Any]:
        return [MultipleOf(16)]  # what the sm90 tier's loads take

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, **_: Any
    ) -> tuple[int, ...]:
        """The shape that later versions of vLLM give every cache, without asking."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class LatentBackend(PagedBackend):
    """Its cache has one head, whose key and value are the halves of a latent row."""

    @staticmethod
    def get_builder_cls() -> type:
        return _LatentMetadataBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True


@_inheriting_no_capability
class RecurrentBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "GDN_ATTN"

    @staticmethod
    def get_builder_cls() -> type:
        return _StateMetadataBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


class AbsentBackend(AttentionBackend):
    """Takes the place of a back end whose kernels do not load, so that vLLM picks its next."""

    supported_dtypes = ()
