"""Which ops make each block of a decoder. Blocks refer to a host's weights and know no host.

Every block takes the residual stream of packed tokens, `[T, hidden]`, may overwrite it, and returns
the next.
"""

from hotops._layers.attention import Attention
from hotops._layers.batch import Batch, PagedCache, Pages, RecurrentState
from hotops._layers.decoder import DecoderLayer
from hotops._layers.delta_net import DeltaNet
from hotops._layers.dense import MLP, Norm, Projection
from hotops._layers.limits import UnsupportedError, check_limits
from hotops._layers.moe import MixtureOfExperts

__all__ = [
    "MLP",
    "Attention",
    "Batch",
    "DecoderLayer",
    "DeltaNet",
    "MixtureOfExperts",
    "Norm",
    "PagedCache",
    "Pages",
    "Projection",
    "RecurrentState",
    "UnsupportedError",
    "check_limits",
]
