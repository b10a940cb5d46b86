"""A mixture of gated experts, alone or beside an MLP."""

from typing import NamedTuple

import torch
from torch import Tensor

from hotops._layers.dense import MLP, AnyNorm, Norm, Projection, Reduction, added
from hotops._layers.foreign import ForeignBlock
from hotops._ops.linear import linear
from hotops._ops.moe import ClampedSwiGLU, RouterWeights, RoutingRule, SharedExpert, fused_moe
from hotops._packed import PackedWeight


class Experts(NamedTuple):
    """All that follows the router's logits."""

    w13: Tensor
    w2: Tensor
    topk: int
    renormalize: bool
    expert_start: int = 0  # the id of the first expert that this rank holds
    reduce: Reduction | None = None
    routing: RoutingRule = RoutingRule()
    activation: str | ClampedSwiGLU = "silu"
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    interleaved: bool = False

    def __call__(
        self,
        x: Tensor,
        logits: Tensor | RouterWeights,
        shared_expert: SharedExpert | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = fused_moe(
            x,
            logits,
            self.w13,
            self.w2,
            self.topk,
            self.renormalize,
            expert_start=self.expert_start,
            shared_expert=shared_expert,
            residual=residual if self.reduce is None else None,
            activation=self.activation,
            w13_bias=self.w13_bias,
            w2_bias=self.w2_bias,
            interleaved=self.interleaved,
            routing=self.routing,
        )
        if self.reduce is None:
            return y
        return self.reduce(y) if residual is None else self.reduce(y).add_(residual)


class MixtureOfExperts(NamedTuple):
    norm: AnyNorm
    router: Projection  # a column for each expert; a second weight gates `shared_expert`
    experts: Experts
    shared_expert: SharedExpert | None = None

    @property
    def expert_start(self) -> int:
        return self.experts.expert_start

    @property
    def w2(self) -> Tensor:
        return self.experts.w2

    def __call__(self, hidden: Tensor) -> Tensor:
        # Only a lone token gains. Otherwise the router is tuned and profiled as a product.
        if len(hidden) == 1 and (router := self._plain_router(hidden.dtype)):
            return self.experts(hidden, router, self.shared_expert, hidden)
        normed, logits = self._normed_and_logits(hidden)
        shared_expert = self.shared_expert
        if shared_expert is not None and len(self.router.weights) > 1:
            shared_expert = shared_expert._replace(logits=logits[:, -1])
            logits = logits[:, :-1]
        return self.experts(normed, logits, shared_expert, hidden)

    def _plain_router(self, dtype: torch.dtype) -> RouterWeights | None:
        weights, norm = self.router.weights, self.norm
        are_plain = all(x.dtype == dtype and not isinstance(x, PackedWeight) for x in weights)
        if not are_plain or self.router.biases or not isinstance(norm, Norm):
            return None
        shared_weight = weights[1] if len(weights) > 1 else None
        return RouterWeights(weights[0], norm.weight, shared_weight, norm.eps, norm.offset)

    def _normed_and_logits(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        # Sigmoid routers are defined in float32, as their scores differ by very little.
        is_sigmoid = self.experts.routing.scoring == "sigmoid"
        if is_sigmoid and self.router.weights[0].dtype != hidden.dtype:
            normed = self.norm(hidden)
            return normed, linear(normed.float(), self.router.weights[0].float())
        normed = hidden.new_empty(hidden.shape)
        # Rows of 257 logits would be misaligned, and cost a BLAS its fast kernels.
        columns = sum(len(weight) for weight in self.router.weights)
        dtype = torch.float32 if is_sigmoid else hidden.dtype
        logits = hidden.new_empty(len(hidden), columns + -columns % 8, dtype=dtype)[:, :columns]
        return normed, self.router.of_normed(hidden, self.norm, norm_out=normed, out=logits)


class ExpertsBesideMLP(NamedTuple):
    """Gemma 4's block. The router, the experts and the MLP each normalise the input their way."""

    mlp: MLP | ForeignBlock
    router_norm: Norm
    router: Projection
    experts_norm: AnyNorm
    experts: Experts
    experts_post_norm: AnyNorm
    post_norm: AnyNorm  # of the sum of both

    def __call__(self, hidden: Tensor, factor: Tensor | None = None) -> Tensor:
        logits = self.router.of_normed(hidden, self.router_norm)
        mixed = self.experts_post_norm(self.experts(self.experts_norm(hidden), logits))
        return added(hidden, self.mlp.added_to(mixed, hidden), self.post_norm, factor)
