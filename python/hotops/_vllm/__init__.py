"""The adapter for vLLM, which calls `register` in each of its processes.

Importing this package imports no vLLM, and nothing in it initialises CUDA.
"""

import os
from typing import Any

from hotops._vllm.report import BLOCKS, FAMILIES, HEAD, LEFT_ALWAYS, logger


def _is_disabled() -> bool:
    return os.environ.get("HOTOPS_DISABLE") == "1"


def register() -> None:
    """Makes vLLM offer each model of a covered family to hotops as it builds it."""
    if _is_disabled():
        return
    from hotops._vllm import hooks

    if reason := hooks.misfit():
        logger.warning("hotops steps aside: %s", reason)
        return

    from hotops._vllm import registry, stand_ins

    registry.offer_models()
    stand_ins.replace_missing_extension()


def overview() -> dict[str, Any]:
    """What the plugin would do in the installed vLLM, before a model and its settings are known."""
    import vllm

    from hotops._vllm import hooks, stand_ins

    if reason := "HOTOPS_DISABLE is 1" if _is_disabled() else hooks.misfit():
        parts = {"everything": f"vLLM: {reason}"}
    else:
        parts = dict.fromkeys([*BLOCKS.values(), HEAD], "hotops")
        left = LEFT_ALWAYS | {"other models": f"hotops covers {FAMILIES}"}
        parts |= {part: f"vLLM: {reason}" for part, reason in left.items()}
        if not stand_ins.has_extension():
            parts["vllm._custom_ops"] = "hotops, as vLLM's extension does not load"
    return {"version": vllm.__version__, "tested": hooks.is_tested(), "parts": parts}
