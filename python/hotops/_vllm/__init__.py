"""The adapter for vLLM, which calls `register` in each of its processes.

Importing this package imports no vLLM, and nothing in it initialises CUDA.
"""

import os
from importlib.util import find_spec
from typing import Any

from hotops._vllm.report import BLOCKS, FAMILIES, HEAD, HOST_WORK, LEFT_ALWAYS, SAMPLING, logger


def _is_disabled() -> bool:
    return os.environ.get("HOTOPS_DISABLE") == "1"


def before_platform() -> None:
    """A platform plugin that names none: no other hook runs before vLLM needs its extension."""
    if not _is_disabled():
        from hotops._vllm.cuda_stubs import stub_missing_libraries

        stub_missing_libraries()


def register() -> None:
    """Makes vLLM offer each model of a covered family to hotops as it builds it."""
    if _is_disabled():
        return
    from hotops._vllm import hooks

    if reason := hooks.misfit():
        logger.warning("hotops steps aside: %s", reason)
        return

    from hotops._vllm import registry, runner_choice, stand_ins

    registry.offer_models()
    runner_choice.prefer_our_runner()
    stand_ins.replace_missing_extension()
    if find_spec("flashinfer") is None:  # vLLM would import it regardless.
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")


def overview() -> dict[str, Any]:
    """What the plugin would do in the installed vLLM, before a model and its settings are known."""
    import vllm

    from hotops._vllm import hooks, stand_ins

    if reason := "HOTOPS_DISABLE is 1" if _is_disabled() else hooks.misfit():
        parts = {"everything": f"vLLM: {reason}"}
    else:
        from hotops._vllm.runner_choice import platform_obstacle

        parts = dict.fromkeys([*BLOCKS.values(), HEAD, SAMPLING, HOST_WORK], "hotops")
        left = LEFT_ALWAYS | {"other models": f"hotops covers {FAMILIES}"}
        if reason := platform_obstacle():
            left |= dict.fromkeys([SAMPLING, HOST_WORK], reason)
        parts |= {part: f"vLLM: {reason}" for part, reason in left.items()}
        if not stand_ins.has_extension():
            parts["vllm._custom_ops"] = "hotops, as vLLM's extension does not load"
    return {"version": vllm.__version__, "tested": hooks.is_tested(), "parts": parts}
