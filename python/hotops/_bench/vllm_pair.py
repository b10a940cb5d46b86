"""Times vLLM with hotops and alone, each in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import transformers

from hotops._bench import random_adapters, vllm_cases, vllm_drafts
from hotops._measuring.requests import Request
from hotops._models.loading import loading
from hotops._models.published import as_published
from hotops._models.shapes import shape_config

BASELINE = "vLLM"
_SEQUENCES_OF_MIXED_ALONE = 64


def bench_vllm(
    name: str,
    layers: int | None,
    requests: Sequence[Request],
    with_mixed: bool,
    with_drafts: bool,
    steps: int,
    options: dict[str, Any],
    baseline_options: dict[str, Any] | None,
    progress: Callable[[str], None],
    adapters: int = 0,
) -> dict[str, Any]:
    """A report's "engines" and "rows". Whatever fails has an "error".

    Without `baseline_options`, vLLM alone is not timed.
    """
    if config := shape_config(name, layers):
        published = as_published(config)
        if with_drafts:
            vllm_drafts.add_mtp_layer(name, published)
        shape = published.to_json_string()
    else:
        shape = None
        with loading(name):
            published = transformers.AutoConfig.from_pretrained(name)
    largest = max((request.batch for request in requests), default=_SEQUENCES_OF_MIXED_ALONE)
    sequences = options.get("max_num_seqs", largest)
    requests = [*requests, vllm_cases.mixed(sequences)] if with_mixed else requests
    longest = max(vllm_cases.longest_text(request, steps) for request in requests)
    if with_drafts:
        options = options | {"speculative_config": vllm_drafts.SPECULATIVE_CONFIG}
        longest += vllm_drafts.DRAFTS + 1  # Otherwise vLLM would cut the last steps' drafts.
    options = {
        "model": name,
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "max_model_len": longest,
        "max_num_seqs": sequences,
    } | options
    if adapters:
        lora = {"enable_lora": True, "max_loras": adapters, "max_lora_rank": random_adapters.RANK}
        options = lora | options
    job: dict[str, Any] = {"shape": shape, "requests": requests, "steps": steps}
    engines = {}
    with tempfile.TemporaryDirectory() as folder:
        if adapters:
            job["adapters"] = random_adapters.save_adapters(published, adapters, Path(folder))
        for who, changes in [("hotops", {}), (BASELINE, baseline_options)]:
            if changes is not None:
                progress(f"Starting and timing {who}")
                engines[who] = _run(job | {"options": options | changes}, who == BASELINE)
    engines["hotops"].pop("backends", None)  # They are those that it replaced.
    if reason := engines["hotops"].get("left"):
        engines["hotops"] = {"error": f"hotops left the model to vLLM: {reason}"}
    ours, *theirs = (engine.pop("rows", [engine] * len(requests)) for engine in engines.values())
    rows = [
        {
            "name": request.name,
            **request._asdict(),
            **result,
            "peers": {BASELINE: others[0]} if others else {},
        }
        for request, result, *others in zip(requests, ours, *theirs, strict=True)
    ]
    for row in rows if with_drafts else ():
        vllm_drafts.mark(row)
    return {"engines": engines, "rows": rows}


def _run(job: dict[str, Any], is_baseline: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "job")
        file.write_text(json.dumps(job))
        process = subprocess.run(
            [sys.executable, "-m", "hotops._bench.vllm_engine", file],
            env=os.environ | {"HOTOPS_DISABLE": str(int(is_baseline))},
            stdout=sys.__stderr__,  # vLLM's log is the progress.
        )
        if process.returncode:
            return {"error": f"vLLM ended with status {process.returncode}"}
        return dict(json.loads(file.read_text()))
