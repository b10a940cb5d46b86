"""Times one vLLM engine. `python -m` runs it on a job's file, which it overwrites with results."""

import json
import sys
import time
import zlib
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from vllm import LLM, SamplingParams, envs
from vllm.lora.request import LoRARequest

from hotops._bench import vllm_worker
from hotops._bench.step_times import SAMPLING
from hotops._bench.vllm_cases import Cases
from hotops._measuring.requests import Request
from hotops._measuring.timing import attempt
from hotops._vllm.coverage import RANDOM_WEIGHTS


def run(job: dict[str, Any]) -> dict[str, Any]:
    options = job["options"] | {"worker_extension_cls": f"{vllm_worker.__spec__.name}.Inspector"}
    if job["shape"]:
        options |= {"model": _folder_of(job["shape"]), "load_format": RANDOM_WEIGHTS}
    start = time.perf_counter()
    llm = LLM(**options)
    result = {"start_seconds": time.perf_counter() - start}
    result |= llm.collective_rpc("hotops_backends")[0]
    folders = enumerate(job.get("adapters", ()), 1)
    adapters = [LoRARequest(f"adapter{number}", number, folder) for number, folder in folders]
    cases = Cases(
        partial(_generate, llm, adapters), llm.model_config.get_vocab_size(), job["steps"]
    )
    rows = []
    for request in map(Request._make, job["requests"]):
        rows.append(attempt(partial(cases.time, request)))
        print(f"{request.name}: {rows[-1]}", flush=True)
    return result | {"rows": rows}


def _folder_of(config: str) -> str:
    """The same on every run, since vLLM files what it compiles under the model's path."""
    folder = Path(envs.VLLM_CACHE_ROOT, "hotops_shapes", f"{zlib.crc32(config.encode()):08x}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(config)
    return str(folder)


def _generate(
    llm: Any, adapters: Sequence[Any], prompts: Sequence[list[int]], lengths: Sequence[int]
) -> list[list[int]]:
    options = dict(ignore_eos=True, detokenize=False, **SAMPLING)
    outputs = llm.generate(
        [{"prompt_token_ids": list(prompt)} for prompt in prompts],
        [SamplingParams(max_tokens=length, **options) for length in lengths],
        use_tqdm=False,
        lora_request=list(islice(cycle(adapters), len(prompts))) or None,
    )
    answers = [list(output.outputs[0].token_ids) for output in outputs]
    for answer, length in zip(answers, lengths, strict=True):
        if len(answer) != length:
            raise RuntimeError(f"vLLM made {len(answer)} tokens, not {length}")
    return answers


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(json.dumps(attempt(partial(run, json.loads(file.read_text())))))
