"""The gated delta net."""

from typing import NamedTuple

import torch
from torch import Tensor

from hotops._layers.batch import Batch, RecurrentState
from hotops._layers.dense import AnyNorm, AnyProjection, Norm
from hotops._ops.delta_net import MOST_TAPS_WITH_DRAFTS, fused_delta_net


class DeltaNet(NamedTuple):
    norm: AnyNorm
    qkv_z_b_a: AnyProjection
    output: AnyProjection
    conv_weight: Tensor  # [channels, width]
    a_log: Tensor
    dt_bias: Tensor
    gated_norm: Norm
    value_heads: int
    key_size: int
    value_size: int
    post_norm: AnyNorm | None = None
    column_order: Tensor | None = None  # where the projections are not laid out as their name says

    @property
    def takes_drafts(self) -> bool:
        return self.conv_weight.shape[1] <= MOST_TAPS_WITH_DRAFTS

    def __call__(self, hidden: Tensor, batch: Batch, state: RecurrentState) -> Tensor:
        projected = self.qkv_z_b_a.of_normed(hidden, self.norm)
        if self.column_order is not None:
            projected = projected.index_select(1, self.column_order)
        heads = self.value_heads
        widths = [len(self.conv_weight), heads * self.value_size, heads, heads]
        qkv, z, b, a = projected.split_with_sizes(widths, 1)
        mixed = fused_delta_net(
            qkv,
            z.view(-1, self.value_heads, self.value_size),
            a,
            b,
            self.conv_weight,
            self.a_log,
            self.dt_bias,
            self.gated_norm.weight,
            state.convolution,
            state.recurrent,
            state.slots,
            None if batch.uniform else batch.cu_seqlens,
            eps=self.gated_norm.eps,
            has_state=state.has_state,
            pad_slot=state.pad_slot,
            checkpoints=state.checkpoints,
            draft_slots=state.draft_slots,
            accepted=state.accepted,
        )
        return self.output.added_to(hidden, mixed.flatten(1), self.post_norm)


def order_of_interleaved(net: DeltaNet) -> Tensor:
    """For one projection that gives each key head's q, k, v and z, and one for its b and a."""
    values = net.value_heads * net.value_size
    key_heads = (len(net.conv_weight) - values) // (2 * net.key_size)
    widths = [len(net.conv_weight) + values, 2 * net.value_heads]
    qkvz, ba = torch.arange(sum(widths), device=net.a_log.device).split_with_sizes(widths)
    sizes = [net.key_size, net.key_size, values // key_heads, values // key_heads]
    parts = [
        *qkvz.view(key_heads, -1).split_with_sizes(sizes, 1),
        *ba.view(key_heads, -1).chunk(2, 1),
    ]
    return torch.cat([part.flatten() for part in parts])
