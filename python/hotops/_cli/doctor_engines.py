"""The part of `hotops doctor` that says what hotops replaces in each installed engine."""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hotops._cli.output import print_progress, print_table

_OURS = "hotops"
_NEVER_REPLACED = ("embedding", "vision tower")
_LAYERS = 4  # enough for each kind of layer in Qwen3.5/3.6


def examine_engines(checkpoint: str | None) -> dict[str, Any]:
    """For the checkpoint, or else for a model of each family. Each is built, without weights."""
    if not find_spec("transformers"):  # vLLM needs it too.
        if checkpoint is not None:
            raise ValueError("reading a model needs transformers: pip install transformers")
        return {}
    import transformers

    from hotops._loading.routes import open_checkpoint, split_gguf_name
    from hotops._models.adapters import base_of
    from hotops._models.loading import loading

    given = {}
    if checkpoint is not None:
        with loading(checkpoint):
            given[checkpoint] = base_of(checkpoint)
    is_gguf = any(split_gguf_name(source)[1] is not None for source in given.values())
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):  # where vLLM logs
        models = given or _one_of_each_family(Path(folder))
        configs = {}
        for name, source in models.items():
            with loading(source):
                file = open_checkpoint(source) if is_gguf else None
                configs[name] = (
                    file.config if file else transformers.AutoConfig.from_pretrained(source)
                )
        # First, since vLLM puts its own config classes in the place of some of transformers'.
        ours = _each(_in_transformers, configs)
        engines = {"transformers": {"version": transformers.__version__, "models": ours}}
        suits_vllm = find_spec("vllm") and not is_gguf
        return engines | ({"vllm": _examine_vllm(models)} if suits_vllm else {})


def print_engines(report: Mapping[str, Any], checkpoint: str | None) -> None:
    for key, title in (("transformers", "transformers"), ("vllm", "vLLM")):
        if (engine := report.get(key)) is None:
            continue
        untested = "" if engine.get("tested", True) else ", which is not tested"
        print(f"\n{title} {engine['version']}{untested}\n")
        if checkpoint is None:
            families = defaultdict(list)
            for name, parts in engine["models"].items():
                families[_summary(parts)].append(name)
            rows = (["\n".join(names), summary] for summary, names in families.items())
            print_table(["families", "run on"], rows)
        else:
            print_table(["part", "runs on"], map(list, engine["models"][checkpoint].items()))


def _one_of_each_family(folder: Path) -> dict[str, str]:
    from hotops._layers.families import FAMILIES
    from hotops._models.published import as_published, config_for

    for model_type in FAMILIES:
        config = config_for(model_type, num_hidden_layers=_LAYERS, dtype="bfloat16")
        as_published(config).save_pretrained(folder / model_type)
    return {family.name: str(folder / model_type) for model_type, family in FAMILIES.items()}


def _each(examine: Callable[[Any], dict[str, str]], models: Mapping[str, Any]) -> dict[str, Any]:
    results = {}
    for name, model in models.items():
        try:
            results[name] = examine(model)
        except Exception as error:  # The engines raise all kinds.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            results[name] = {"error": f"the engine cannot build it: {cause}"}
    return results


def _in_transformers(config: Any) -> dict[str, str]:
    from hotops._transformers.preview import preview

    report = preview(config)
    left = {part: f"transformers: {reason}" for part, reason in report.skipped.items()}
    if getattr(config, "quantization_config", None):
        left["quantised weights"] = _reader_of_weights(config)
    return dict.fromkeys(report.replaced, _OURS) | left


def _reader_of_weights(config: Any) -> str:
    from hotops._loading.routes import scheme_of
    from hotops._loading.schemes import UnknownSchemeError

    try:
        scheme_of(config, config.quantization_config)
    except UnknownSchemeError as reason:
        return f"transformers: {reason}"
    return f"{_OURS}, if hotops.from_pretrained or a hotops command loads them"


def _examine_vllm(models: Mapping[str, str]) -> dict[str, Any]:
    print_progress("Building models in vLLM, without their weights")
    import vllm

    from hotops._vllm import releases
    from hotops._vllm.preview import preview

    def examine(checkpoint: str) -> dict[str, str]:
        report = preview(checkpoint)
        return report.rows() | dict.fromkeys(report.replaced, _OURS)

    results = _each(examine, models)
    return {
        "version": vllm.__version__,
        "tested": releases.version() in releases.TESTED,
        "models": results,
        "parts": {part: who for parts in results.values() for part, who in parts.items()},
    }


def _summary(parts: Mapping[str, str]) -> str:
    others = [
        f"{part}: {who}"
        for part, who in parts.items()
        if who != _OURS and part not in _NEVER_REPLACED
    ]
    if _OURS not in parts.values():
        return "\n".join(others)
    return "\n".join([f"{_OURS}, except for" if others else _OURS, *others])
