"""The auxiliary hidden states that drafters such as EAGLE-3 read: the inputs of some layers."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from hotops._layers import Batch, Decoder, Past
from hotops._layers.obstacles import require


class Taps:
    def __init__(self, model: nn.Module, decoder: nn.Module) -> None:
        from vllm.model_executor.models.interfaces import get_eagle_decoder

        # vLLM tells it which layers only after loading. In the transformers back end, it is a
        # model round the decoder, which would collect the states with hooks.
        self._owner: Any = get_eagle_decoder(model)
        self._is_decoder = self._owner is decoder
        is_known = self._is_decoder or hasattr(self._owner, "_aux_hidden_states")
        require(is_known, decoder, "hands its states to the drafter in a way that is unknown")
        if not self._is_decoder:
            self._owner.set_aux_hidden_state_layers = self._owner._set_aux_hidden_state_layers
        self._states: list[Tensor] = []

    def run(self, decoder: Decoder, hidden: Tensor, batch: Batch, pasts: Sequence[Past]) -> Tensor:
        """What `decoder` gives, with a copy kept of the residual stream before each such layer."""

        def through(layers: slice, hidden: Tensor) -> Tensor:
            part = batch._replace(image_features=batch.image_features[layers])
            return decoder._replace(layers=decoder.layers[layers])(hidden, part, pasts[layers])

        start = 0
        for tap in range(len(decoder.layers) + 1):
            if tap in self._owner.aux_hidden_state_layers:
                hidden, start = through(slice(start, tap), hidden), tap
                self._states.append(hidden.clone())
        return through(slice(start, None), hidden)

    def handing_over(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def forward_with_states(*arguments: Any, **options: Any) -> Any:
            result = forward(*arguments, **options)
            states, self._states = self._states, []
            if self._is_decoder:
                return (result, states) if states else result
            self._owner._aux_hidden_states += [state[None] for state in states]
            return result

        return forward_with_states
