"""`hotops bench vllm`."""

import json
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from hotops._cli.bench_common import (
    DEFAULT_MODELS,
    DecodeOption,
    Draft,
    LayersOption,
    ModelArgument,
    PrefillOption,
    TokensOption,
    begin_report,
    beside_hotops,
    finish_report,
    outcome,
    parse_requests,
    print_heading,
)
from hotops._cli.options import DType, DTypeOption, find_device
from hotops._cli.output import JsonFlag, listed, print_progress, print_table


def _arguments_option(whose: str) -> Any:
    return typer.Option(metavar="JSON", help=f"More arguments of vllm.LLM, for {whose}.")


def bench_vllm(
    model: ModelArgument = None,
    decode: DecodeOption = None,
    prefill: PrefillOption = None,
    tokens: TokensOption = None,
    layers: LayersOption = None,
    engine: Annotated[str, _arguments_option("both engines")] = "{}",
    baseline: Annotated[str, _arguments_option("vLLM alone")] = "{}",
    dtype: DTypeOption = DType.BFLOAT16,
    as_json: JsonFlag = False,
    agent: Annotated[
        int | None,
        typer.Option(
            min=128,
            metavar="TOKENS",
            help="Also time one conversation of 12 turns that grows to this length, such as 65536.",
        ),
    ] = None,
    mixed: Annotated[
        bool, typer.Option("--mixed", help="Also time a queue of requests of many lengths.")
    ] = False,
    draft: Annotated[
        Draft | None,
        typer.Option(
            help="Have the MTP layer make three drafts per step, in both engines. "
            "Acceptance is synthetic, at 3.0 tokens per step."
        ),
    ] = None,
    with_peers: Annotated[
        bool, typer.Option("--peers/--no-peers", help="Also time vLLM alone.")
    ] = True,
    lora: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="N",
            help="Spread the requests over N random rank-16 LoRA adapters on all projections.",
        ),
    ] = 0,
) -> None:
    """Time vLLM's decode, prefill and start, with hotops and alone."""
    requests = parse_requests(decode, prefill)
    options, baseline_options = _arguments("--engine", engine), _arguments("--baseline", baseline)
    if find_spec("vllm") is None:
        raise ImportError("this command needs vLLM: pip install vllm")

    from hotops._bench import vllm_cases, vllm_pair
    from hotops._bench.model import DEFAULT_REQUESTS, DEFAULT_STEPS
    from hotops._bench.peers import version_of

    where = find_device(None)
    name = DEFAULT_MODELS[where.type] if model is None else model
    if agent:
        requests.append(vllm_cases.agent(agent))
    # On the CPU, vLLM would ask for nine tenths of the machine's memory.
    memory = {"kv_cache_memory_bytes": 2 << 30} if where.type == "cpu" else {}
    results = vllm_pair.bench_vllm(
        name,
        layers,
        requests if requests or mixed else DEFAULT_REQUESTS[where.type],
        mixed,
        draft is not None,
        tokens or DEFAULT_STEPS[where.type],
        {"dtype": dtype.value, **memory, **options},
        baseline_options if with_peers else None,
        print_progress,
        lora,
    )
    # Last, since this process then holds memory on the card.
    report, _ = begin_report("vllm", where, dtype.in_torch(), None)
    report["versions"]["vllm"] = version_of("vllm")
    report |= {"model": name, "layers": layers, "engine": options, "baseline": baseline_options}
    report |= {"draft": draft and draft.value, "lora": lora}
    finish_report(report | results, as_json, print_report)


def _arguments(flag: str, text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise ValueError(f"""{flag} is {text!r}, needs JSON such as {{"enforce_eager": true}}""")
    return arguments


def print_report(report: dict[str, Any]) -> None:
    print_heading(report)
    if adapters := report.get("lora"):
        print(f"Every request has a LoRA adapter, out of {adapters}.")
    engines = report["engines"]
    _, *peers = engines
    rows = [
        [row["name"], outcome(row, "tokens_per_s"), *(beside_hotops(row, x) for x in peers)]
        for row in report["rows"]
    ]
    rows.append(["seconds to start", *(outcome(x, "start_seconds") for x in engines.values())])
    print_table(["tokens/s", *engines], rows, numeric=list(engines))
    for module, reason in engines["hotops"].get("modules_left", {}).items():
        print(f"hotops left {module} to vLLM: {reason}")
    for peer in peers:
        if backends := engines[peer].get("backends"):
            print(f"The back ends of {peer} {report['versions']['vllm']}: {listed(backends)}")
