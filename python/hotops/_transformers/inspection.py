"""Finds the modules whose work the kernels would not reproduce.

People change models in more ways than a list could hold. So there is one rule: hotops stands in
for a module only if it is what transformers would build from today's config, and would run only
code that transformers ships. All that was looked at goes into a `Watch`.
"""

import copy
from collections import defaultdict
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils, masking_utils, modeling_utils
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from hotops._layers import UnsupportedError
from hotops._layers.obstacles import has_hooks
from hotops._layers.reading import ACTIVATIONS
from hotops._packed import PackedWeight, TransposedWeight
from hotops._transformers.provenance import Survey, survey_of, survey_of_function
from hotops._transformers.subclassing import shipped_class
from hotops._transformers.watching import Watch

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# The blocks read these from the module, so they may have any value.
_READ_BY_BLOCKS = frozenset(
    "attention_dropout attn_logit_softcapping eps jitter_noise norm_topk_prob scaling top_k "  # noqa: SIM905
    "residual_multiplier training use_rope variance_epsilon".split()
)
_STANDARD_FUNCTIONS = ("eager_", "sdpa_", "flash_attention_", "flex_attention_")
_CACHE_CLASSES = ("DynamicCache", "DynamicLayer", "DynamicSlidingWindowLayer")


class Inspection:
    """One look at the layers of one decoder."""

    def __init__(self, decoder: Any, layers: list[Any], like: Tensor, watch: Watch) -> None:
        self._config, self.like, self.watch = decoder.config, like, watch
        self._home = (shipped_class(decoder) or type(decoder)).__module__
        self._twins: dict[nn.Module, list[nn.Module]] = defaultdict(list)
        self._surveys: dict[object, Survey] = {}
        self._plain_config = copy.deepcopy(self._config)
        for index, layer in enumerate(layers):
            self._pair(layer, index)

    def obstacle(self, module: nn.Module) -> str | None:
        """Why `module` itself, apart from its children, is not transformers' plain code."""
        twins = self._twins.get(module, [])
        if type(module).__name__ in ACTIVATIONS and _comes_from(module, "torch.", "transformers."):
            twins = [type(module)()]
        if not _comes_from(module, self._home, "torch.nn.modules.", "transformers.activations"):
            return _unknown_class(module)
        for twin in twins:
            if not isinstance(module, type(twin)):
                return f"is a {type(module).__name__} in the place of a {type(twin).__name__}"
        surveys = [self._code(type(module), "forward", "__call__"), *self._dispatched(module)]
        if reason := _weights_obstacle(module, self.like) or code_obstacle(module, *surveys):
            return reason
        if vars(module).get("config", self._config) is not self._config:
            return "has a config of its own"
        for twin in twins:
            for name in _differences(module, twin):
                if any(name in survey.names for survey in surveys):
                    value = repr(vars(module).get(name)).partition("\n")[0][:40]
                    return f"has {name}={value}, unlike a module built from the config"
        return None

    def obstacle_to_calling(self, module: nn.Module) -> str | None:
        """For the embedding and the rotary module: hotops calls them, but not at every step."""
        if not _comes_from(module, self._home, "torch.nn.modules.sparse"):
            return _unknown_class(module)
        if getattr(module, "max_norm", None) is not None:
            return "has a max_norm"
        survey = self._code(type(module), "forward", "__call__")
        return _weights_obstacle(module, self.like) or code_obstacle(module, survey)

    def _pair(self, layer: nn.Module, index: int) -> None:
        """Finds each module of `layer` its twin in a layer that is built anew, without weights."""
        cls: Any = shipped_class(layer)
        if cls is None or cls.__module__ != self._home:
            return
        try:
            with torch.device("meta"):
                twin = cls(self._plain_config, index)
        except Exception as error:
            raise UnsupportedError(f"its config no longer describes a layer ({error!r})") from error
        pairs = [(layer, twin)]
        for module, twin in pairs:
            self._twins[module].append(twin)
            for name, child in module._modules.items():
                if child is not None and twin._modules.get(name) is not None:
                    pairs.append((child, twin._modules[name]))

    def _code(self, cls: type, *methods: str, follow: bool = True) -> Survey:
        if (key := (cls, methods)) not in self._surveys:
            self._surveys[key] = survey_of(cls, *methods, follow=follow)
            self.watch.include_bindings(self._surveys[key].watch)
        return self._surveys[key]

    def _dispatched(self, module: nn.Module) -> list[Survey]:
        """The code that `module` reaches through the cache or a registry, and not by name."""
        if "o_proj" in module._modules:
            name = self._config._attn_implementation or "eager"
            registries = [masking_utils.ALL_MASK_ATTENTION_FUNCTIONS]
            attention: Any = modeling_utils.ALL_ATTENTION_FUNCTIONS
            if self._lookup(attention, name) is not None or name != "eager":
                registries.insert(0, attention)
            caches = [getattr(cache_utils, cls) for cls in _CACHE_CLASSES]
            return [
                *(self._registered(registry, name, _STANDARD_FUNCTIONS) for registry in registries),
                *(self._code(cls, "update", follow=False) for cls in caches),
            ]
        if hasattr(module, "_apply_gate"):
            name = self._config._experts_implementation or "eager"
            gate = self._code(type(module), "_apply_gate")
            if self._lookup(ALL_EXPERTS_FUNCTIONS, name) is None:
                return [gate]
            return [gate, self._registered(ALL_EXPERTS_FUNCTIONS, name, ("",))]
        return []

    def _lookup(self, registry: Any, name: str) -> Any:
        local = self.watch.get(registry._local_mapping, name)
        return local or self.watch.get(registry._global_mapping, name)

    def _registered(self, registry: Any, name: str, prefixes: tuple[str, ...]) -> Survey:
        if (key := (id(registry), name)) not in self._surveys:
            function = self._lookup(registry, name)
            survey = survey_of_function(function) if function else Survey()
            self.watch.include_bindings(survey.watch)
            if not getattr(function, "__name__", "?").startswith(prefixes):
                survey = Survey()
                survey.replaced = f"the function registered as {name!r}"
            self._surveys[key] = survey
        return self._surveys[key]


def head_obstacle(head: nn.Module, like: Tensor) -> str | None:
    """Why `head` is no plain linear layer with weights such as `like`."""
    if not isinstance(head, nn.Linear):
        return _unknown_class(head)
    if "weight" not in head._parameters or "bias" not in head._parameters:
        return "has weights that are no parameters"
    survey = survey_of(type(head), "forward", "__call__")
    return _weights_obstacle(head, like) or code_obstacle(head, survey)


def code_obstacle(module: nn.Module, *surveys: Survey) -> str | None:
    """Why someone would notice if the code of `surveys` no longer ran for `module`."""
    for survey in surveys:
        if survey.replaced:
            return f"runs {survey.replaced}, which is custom code"
        for name in survey.methods & vars(module).keys():
            if name != "forward":
                return f"has a replaced {name}"
            if not _is_hub_kernel(module):
                return "has a replaced forward, as after offloading or dispatch over devices"
    return "has forward hooks" if has_hooks(module) else None


def weight_obstacle(
    weight: Tensor, like: Tensor, is_projection: bool = False, by_columns: bool = False
) -> str | None:
    if type(weight) not in (nn.Parameter, PackedWeight, TransposedWeight):
        return f"is a {type(weight).__name__}, as after quantisation or sharding"
    if weight.device != like.device:
        return f"is on {weight.device}, while the embedding is on {like.device}"
    if weight.dtype not in _DTYPES:
        return f"is {weight.dtype}, not bfloat16, float16 or float32"
    may_be_float32 = weight.ndim == 1 and not is_projection
    if weight.dtype != like.dtype and not (may_be_float32 and weight.dtype == torch.float32):
        return f"is {weight.dtype}, while the embedding is {like.dtype}"
    if weight.layout != torch.strided or not (weight.mT if by_columns else weight).is_contiguous():
        return "is not contiguous"
    return None


def _weights_obstacle(module: nn.Module, like: Tensor) -> str | None:
    is_projection = isinstance(module, nn.Linear)
    is_sigmoid_router = "e_score_correction_bias" in module._buffers  # It computes in float32.
    is_transposed = getattr(module, "is_transposed", False) is True
    for name, weight in module._parameters.items():
        if weight is None:
            continue
        own_like = (
            like.new_empty(0).float()
            if is_sigmoid_router and weight.dtype == torch.float32
            else like
        )
        by_columns = is_transposed and weight.ndim == 3
        if reason := weight_obstacle(weight, own_like, is_projection, by_columns):
            return f"has a {name} that {reason}"
    return None


def _is_hub_kernel(module: nn.Module) -> bool:
    """Such a kernel computes what the class does. It is bound to the module, and marks it."""
    forward = vars(module)["forward"]
    is_bound = isinstance(forward, MethodType) and forward.__self__ is module
    return is_bound and "_kernel_repo" in vars(module) and forward.__name__ == "forward"


def _comes_from(module: nn.Module, *files: str) -> bool:
    bases = type(module).__mro__
    return any(base.__module__.startswith(files) for base in bases[: bases.index(nn.Module)])


def _unknown_class(module: nn.Module) -> str:
    cls = type(module)
    return f"is a {cls.__module__}.{cls.__name__}, for which there is no kernel"


_MODULE_STATE = frozenset(vars(nn.Module())) | _READ_BY_BLOCKS | {"config", "forward"}


def _differences(module: nn.Module, twin: nn.Module) -> list[str]:
    """The attributes that differ. Functions and partials show by their text what they are."""
    ours, theirs = vars(module), vars(twin)
    names = sorted((ours.keys() | theirs.keys()) - _MODULE_STATE)
    return [
        name
        for name in names
        if ours.get(name) is not theirs.get(name) and repr(ours.get(name)) != repr(theirs.get(name))
    ]
