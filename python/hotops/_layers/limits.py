"""What the blocks cannot run, found before a host gives up its own code."""

from hotops._layers.attention import Attention
from hotops._layers.decoder import DecoderLayer
from hotops._layers.moe import MixtureOfExperts


class UnsupportedError(Exception):
    """Raised, before anything is written, where only the host's own code can serve."""


def check_limits(layer: DecoderLayer) -> None:
    mixer, feed_forward = layer
    if isinstance(mixer, Attention):
        _check("the head size", mixer.head_size, 512)
    else:
        _check("the delta net's head size", max(mixer.key_size, mixer.value_size), 256)
        _check("the convolution's width", mixer.conv_weight.shape[1], 8)
    if isinstance(feed_forward, MixtureOfExperts):
        _check("the number of experts", feed_forward.router.weights[0].shape[0], 2048)


def _check(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise UnsupportedError(f"{what} is {size}, over the kernels' limit of {limit}")
