"""Spares `generate` its two slowest preparations, by copying what they gave the last time.

transformers still makes each once, and again whenever anything that it rests on has changed.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from transformers.cache_utils import DynamicCache
from transformers.generation import utils as generation_utils

from hotops._transformers.calling import CACHE
from hotops._transformers.provenance import survey_of
from hotops._transformers.watching import Watch

_SCALARS = {type(None), bool, int, float, str}


class _Merge(NamedTuple):
    sources: str
    settings: Any
    arguments: dict[str, Any]  # what the options add to the model's arguments


class _EmptyCache(NamedTuple):
    cache: DynamicCache
    config: Any
    mode: object
    watch: Watch


_empty_caches: WeakKeyDictionary[nn.Module, _EmptyCache] = WeakKeyDictionary()
_last_merges: WeakKeyDictionary[nn.Module, _Merge] = WeakKeyDictionary()


def merged_settings(
    model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, dict[str, Any]]:
    """The call's generation config, and the arguments that are left for the model."""
    defaults = model.generation_config
    options = {name: value for name, value in kwargs.items() if hasattr(defaults, name)}
    is_usual = len(args) == 1 and args[0] is None and _runs_shipped_code(model)
    if not is_usual or (sources := _sources(model, options)) is None:
        return original(model, *args, **kwargs)  # type: ignore[no-any-return]
    merge = _last_merges.get(model)
    if merge is None or merge.sources != sources:
        settings, added = original(model, None, **options)
        merge = _last_merges[model] = _Merge(sources, copy.deepcopy(settings), added)
    arguments = {name: value for name, value in kwargs.items() if name not in options}
    return _copy_of(merge.settings), arguments | merge.arguments


def add_cache(
    model: Any,
    original: Callable[..., Any],
    /,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    generation_mode: object,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Gives `model_kwargs` a cache. transformers would ask the config about each layer."""
    settings, config, kept = generation_config, model.config, _empty_caches.get(model)
    is_usual = (
        model_kwargs.get(CACHE) is None
        and settings.use_cache is True
        and settings.cache_implementation is None
        and not settings.is_assistant
    )
    is_same = kept and kept.config is config and kept.mode == generation_mode
    if is_usual and kept and is_same and kept.watch.holds():
        model_kwargs[CACHE] = _copy_of_empty(kept.cache)
        return None
    result = original(model, settings, model_kwargs, generation_mode, *args, **kwargs)
    cache = model_kwargs.get(CACHE)
    if is_usual and type(cache) is DynamicCache and (watch := _watch_for_cache(model)):
        _empty_caches[model] = _EmptyCache(_copy_of_empty(cache), config, generation_mode, watch)
    return result


def _watch_for_cache(model: Any) -> Watch | None:
    watch = Watch()
    for config in (model.config, model.config.get_text_config(decoder=True)):
        watch.settings(vars(config))
    watch.get(vars(generation_utils), "DynamicCache")
    for cls, method in ((type(model), "_prepare_cache_for_generation"), (DynamicCache, "__init__")):
        if (survey := survey_of(cls, method, follow=False)).replaced:
            return None
        watch.include_bindings(survey.watch)
    return watch


def _copy_of_empty(cache: DynamicCache) -> DynamicCache:
    twin = copy.copy(cache)
    twin.layers = [object.__new__(type(layer)) for layer in cache.layers]
    for layer, new in zip(cache.layers, twin.layers, strict=True):
        vars(new).update(vars(layer))
        for name, value in vars(layer).items():
            if type(value) not in _SCALARS:  # a counter, or a dict of flags
                vars(new)[name] = value.clone() if isinstance(value, Tensor) else copy.copy(value)
    return twin


def _runs_shipped_code(model: Any) -> bool:
    merging = survey_of(type(model), "_prepare_generation_config", follow=False)
    checking = survey_of(type(model.generation_config), "update", "validate", follow=False)
    return not (merging.replaced or checking.replaced)


def _sources(model: Any, options: dict[str, Any]) -> str | None:
    """All that a merge depends on, as text, if text can tell all of it."""
    defaults = vars(model.generation_config)
    # transformers raises an error for an option that was set in the model's config.
    values = [*options.values(), *defaults.values(), *map(vars(model.config).get, defaults)]
    return repr([*options, *defaults, values]) if _are_plain(values) else None


def _are_plain(values: Any) -> bool:
    others = (value for value in values if type(value) not in _SCALARS)
    return all(type(value) in (list, tuple) and _are_plain(value) for value in others)


def _copy_of(settings: Any) -> Any:
    twin = copy.copy(settings)
    for name, value in vars(settings).items():
        if type(value) not in _SCALARS:
            vars(twin)[name] = copy.deepcopy(value)
    return twin
