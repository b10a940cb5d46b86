"""A model's first few layers and its head, as steps that call the ops as a host would."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from hotops._layers import (
    Attention,
    Batch,
    DeltaNet,
    Norm,
    PagedCache,
    Pages,
    Projection,
    RecurrentState,
    UnsupportedError,
)
from hotops._layers.families import NAMES
from hotops._loading.assembly import set_weight
from hotops._measuring.requests import Request
from hotops._measuring.workloads import PAGE_SIZE, Random, sample
from hotops._models.loading import loading, set_random_packed, weight_bytes_under
from hotops._models.recipes import Recipe, recipe_of
from hotops._models.shapes import SHAPES, for_text
from hotops._ops import sampling
from hotops._transformers.generators import path_to_decoder
from hotops._transformers.reading import read_decoder

# So many that a step finds none of its weights in a cache.
_LEAST_WEIGHT_BYTES = 1 << 30
_LEAST_LAYERS = 2


class Step(NamedTuple):
    name: str
    run: Callable[[], object]


def find_config(name: str) -> Any:
    if shape := SHAPES.get(name.lower()):
        return for_text(transformers.AutoConfig.for_model(**shape))
    with loading(name, f"a built-in shape ({', '.join(SHAPES)}), a folder or a name on the Hub"):
        return transformers.AutoConfig.from_pretrained(name).get_text_config()


class Excerpt:
    """Needs only a config: `random` makes every weight and input."""

    def __init__(self, config: Any, random: Random) -> None:
        auto_model: Any = transformers.AutoModelForCausalLM
        with torch.device("meta"):
            model = auto_model.from_config(config, dtype=random.dtype).eval()
        if not (path := path_to_decoder(model)):
            raise ValueError(f"cannot read a {config.model_type} model; hotops knows {NAMES}")
        layers: Any = path[-1].layers
        recipe = recipe_of(config)
        del layers[_enough(layers, getattr(config, "layer_types", None), recipe) :]
        _fill(model, recipe, random)
        try:
            reading = read_decoder(path[-1])
            if reading.left:
                raise UnsupportedError(reading.first_obstacle())
        except UnsupportedError as reason:
            raise ValueError(f"hotops cannot run this model: {reason}") from reason
        assert isinstance(reading.decoder.norm, Norm)
        self._decoder, self._norm, self._rope = reading.decoder, reading.decoder.norm, reading.rope
        self._head = Projection([model.get_output_embeddings().weight])
        self._random = random
        self._layer_width = getattr(reading.embed_layers, "embedding_dim", 0)

    def layers(self, request: Request) -> Step:
        random, decoder = self._random, self._decoder
        new = request.tokens_per_step // request.batch
        positions = torch.arange(request.context - new, request.context, device=random.device)
        tables = self._rope.tables(positions[None], request.batch)
        batch = Batch(
            torch.arange(request.tokens_per_step, device=random.device),
            {name: random.normal(*x.shape, std=0.7, dtype=x.dtype) for name, x in tables.items()},
            None if request.phase == "decode" else random.starts(request.batch, new),
            new,
            longest_context=request.context,
        )
        if self._layer_width:
            batch = batch._replace(
                layer_rows=random.normal(len(batch.positions), self._layer_width)
            )
        table = random.shuffled(request.batch * -(-request.context // PAGE_SIZE))
        table = table.view(request.batch, -1)
        slots = table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        pages = Pages(slots.flatten(), table, table.new_full([request.batch], request.context))
        pasts = [self._past(layer.mixer, pages) for layer in decoder.layers]
        embeddings = self._hidden(request.tokens_per_step)

        def run() -> None:
            # The layers may overwrite their input, so a replay must make it anew.
            decoder(self._norm(embeddings), batch, pasts)

        return Step(f"{request.name}, {len(pasts)} layers", run)

    def head(self, sequences: int) -> Step:
        hidden = self._hidden(sequences)
        options = next(sample(self._random, sequences, 1))

        def run() -> None:
            logits = self._head.of_normed(hidden, self._norm)
            sampling.sample(**options | {"logits": logits})

        return Step(f"decode {sequences}, head and sampling", run)

    def _hidden(self, tokens: int) -> Tensor:
        return self._random.normal(tokens, len(self._norm.weight))

    def _past(self, mixer: object, pages: Pages) -> PagedCache | RecurrentState:
        normal, sequences = self._random.normal, len(pages.seq_lens)
        if isinstance(mixer, Attention):
            shape = pages.block_tables.numel(), PAGE_SIZE, mixer.kv_heads, mixer.head_size
            keys, values = normal(*shape), normal(*shape)
            if mixer.latent is not None:
                keys, values = torch.cat([keys, values], dim=3).chunk(2, dim=3)
            return PagedCache(keys, values, keys, values, pages)
        assert isinstance(mixer, DeltaNet)
        channels, taps = mixer.conv_weight.shape
        shape = sequences, mixer.value_heads, mixer.value_size, mixer.key_size
        state = normal(*shape, std=0.1, dtype=torch.float32)
        convolution = normal(sequences, channels, taps - 1)
        return RecurrentState(convolution, state, self._random.shuffled(sequences))


def _fill(model: Any, recipe: Recipe | None, random: Random) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = torch.ones_like(buffer, device=random.device)
    for name, like in list(model.named_parameters()):
        if kind := recipe and recipe.kind_of(name):
            set_random_packed(model, name, random.packed, kind)
        else:
            set_weight(
                model, name, (random.weight if like.dim() > 1 else random.normal)(*like.shape)
            )


def _enough(layers: Any, layer_types: list[str] | None, recipe: Recipe | None) -> int:
    """How many of the first layers hold one of each kind, and enough weights."""
    kinds = [(layer_types and layer_types[i], type(x.mlp)) for i, x in enumerate(layers)]
    count = max(_LEAST_LAYERS, *(kinds.index(kind) + 1 for kind in kinds))
    while count < len(layers) and weight_bytes_under(recipe, layers[:count]) < _LEAST_WEIGHT_BYTES:
        count += 1
    return count
