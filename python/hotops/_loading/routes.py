"""Chooses who reads a checkpoint: hotops if weights are to be packed, or else transformers."""

from pathlib import Path
from typing import Any

import torch
import transformers

from hotops._layers.families import BUILT_AS
from hotops._loading import rounding
from hotops._loading.assembly import Checkpoint, assemble
from hotops._loading.hub import Repository
from hotops._loading.safetensors_checkpoint import SafetensorsCheckpoint
from hotops._loading.schemes import Scheme, UnknownSchemeError, require_loadable
from hotops._transformers.fallback import warn

_DTYPES = ("bfloat16", "float16", "float32")

_auto_model: Any = transformers.AutoModelForCausalLM


def load(
    name: str,
    quantize: str | None,
    gguf_file: str | None,
    int8_activations: bool | None,
    options: dict[str, Any],
    fp8_activations: bool = True,
) -> Any:
    """`from_pretrained`, short of patching."""
    if checkpoint := open_checkpoint(name, quantize, gguf_file, options):
        return load_packed(checkpoint, quantize, int8_activations, options, fp8_activations)
    if config := options.get("config") or _borrowed_config(Repository(name, options)):
        options = options | {"config": config}
    return _auto_model.from_pretrained(name, **options)


def load_packed(
    checkpoint: Checkpoint,
    quantize: str | None,
    int8_activations: bool | None,
    options: dict[str, Any],
    fp8_activations: bool = True,
) -> Any:
    rest = {key: value for key, value in options.items() if key not in Repository.OPTIONS}
    device = _one_device(rest.pop("device_map", None))
    dtype = rest.pop("dtype", rest.pop("torch_dtype", None))
    if dtype in (None, "auto"):
        dtype = checkpoint.usual_dtype(device)
    if str(dtype).removeprefix("torch.") not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}, needs one of {', '.join(_DTYPES)}")
    attention = rest.pop("attn_implementation", None)
    for key, value in rest.items():
        if not hasattr(checkpoint.config, key) or key == "quantization_config":
            raise TypeError(f"from_pretrained takes no {key} when it packs weights")
        setattr(checkpoint.config, key, value)
    rounds_to_int8 = device.type == "cpu" if int8_activations is None else int8_activations
    encodings = checkpoint.int8_encodings if rounds_to_int8 else ()
    if fp8_activations and checkpoint.allows_fp8_activations:
        encodings += ("e4m3",)
    return assemble(
        checkpoint,
        device,
        getattr(torch, dtype) if isinstance(dtype, str) else dtype,
        attention,
        quantize,
        encodings,
    )


def open_checkpoint(
    name: str,
    quantize: str | None = None,
    gguf_file: str | None = None,
    options: dict[str, Any] | None = None,
) -> Checkpoint | None:
    """Reads no weights yet. None for a checkpoint that is left to transformers."""
    if quantize is not None and quantize not in rounding.CHOICES:
        raise ValueError(f"quantize is {quantize!r}, needs one of {', '.join(rounding.CHOICES)}")
    if gguf_file is None:
        name, gguf_file = split_gguf_name(name)
    repository = Repository(name, options or {})
    checkpoint: Checkpoint | None
    if gguf_file is None:
        checkpoint = _safetensors(repository, quantize, (options or {}).get("config"))
    else:
        from hotops._loading.gguf_checkpoint import GgufCheckpoint

        checkpoint = GgufCheckpoint(repository, gguf_file)
    if quantize and checkpoint and checkpoint.is_quantised:
        raise ValueError(f"quantize is {quantize!r}, but the checkpoint is quantised already")
    return checkpoint


def split_gguf_name(name: str) -> tuple[str, str | None]:
    """The folder or repository, and the file in it if `name` ends in one of GGUF."""
    path = Path(name)
    if path.suffix.lower() != ".gguf" or path.is_dir():
        return name, None
    if path.parent.is_dir() or len(path.parts) < 3 or path.is_absolute():
        return str(path.parent), path.name
    return "/".join(path.parts[:2]), "/".join(path.parts[2:])


def scheme_of(config: Any, described: Any) -> Scheme | None:
    """Raises `UnknownSchemeError` for a model whose weights hotops cannot pack."""
    require_loadable(config, described)
    return Scheme(described) if described else None


def open_safetensors(repository: Repository, config: Any) -> SafetensorsCheckpoint:
    """Plain or quantised, for a model that has been loaded with `config`."""
    try:
        described = (repository.json("config.json") or {}).get("quantization_config")
        scheme = scheme_of(config, described or repository.json("hf_quant_config.json"))
    except UnknownSchemeError as reason:
        raise ValueError(f"hotops cannot read {repository.name}, because {reason}") from None
    return SafetensorsCheckpoint(repository, config, scheme)


def _safetensors(
    repository: Repository, quantize: str | None, config: Any
) -> SafetensorsCheckpoint | None:
    if not quantize and repository.find("config.json") is None:
        return None  # such as an adapter
    config = config or _borrowed_config(repository)
    config = config or transformers.AutoConfig.from_pretrained(
        repository.name, **repository.options
    )
    described = getattr(config, "quantization_config", None) or repository.json(
        "hf_quant_config.json"
    )
    if not (quantize or described):
        return None
    try:
        scheme = scheme_of(config, described)
    except UnknownSchemeError as reason:
        if quantize:
            raise ValueError(f"cannot quantize {repository.name}: {reason}") from None
        warn(f"transformers loads {repository.name} in its own way, because {reason}")
        return None
    return SafetensorsCheckpoint(repository, config, scheme)


def _borrowed_config(repository: Repository) -> Any:
    """For a family that transformers builds with another's classes, without the remote code."""
    settings = repository.json("config.json") or {}
    if (model_type := BUILT_AS.get(settings.get("model_type", ""))) is None:
        return None
    others = {key: x for key, x in settings.items() if key not in ("model_type", "auto_map")}
    return transformers.AutoConfig.for_model(model_type, **others)


def _one_device(device_map: Any) -> torch.device:
    if isinstance(device_map, dict) and len(set(device_map.values())) == 1:
        device_map = next(iter(device_map.values()))
    if device_map == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.get_default_device() if device_map is None else torch.device(device_map)
    except (RuntimeError, TypeError):
        raise ValueError(f"device_map is {device_map!r}; packed weights need one device") from None
