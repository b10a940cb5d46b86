"""`hotops bench model`."""

from collections.abc import Iterator
from enum import Enum
from typing import Annotated, Any

import typer

from hotops._cli.bench_common import (
    DEFAULT_MODELS,
    DecodeOption,
    LayersOption,
    ModelArgument,
    PrefillOption,
    SmsOption,
    TokensOption,
    begin_report,
    beside_hotops,
    finish_report,
    outcome,
    parse_requests,
    peers_of,
    print_heading,
    share,
)
from hotops._cli.options import (
    DeviceOption,
    DType,
    QuantizeOption,
    dtype_option,
    find_device,
    require_transformers,
)
from hotops._cli.output import JsonFlag, figure, print_progress, print_table, printable


class Draft(str, Enum):
    MTP = "mtp"
    LOOKUP = "lookup"


def bench_model(
    model: ModelArgument = None,
    decode: DecodeOption = None,
    prefill: PrefillOption = None,
    tokens: TokensOption = None,
    chunk: Annotated[
        int | None,
        typer.Option(min=1, help="Prefill longer prompts in chunks of this many tokens."),
    ] = None,
    layers: LayersOption = None,
    breakdown: Annotated[
        bool, typer.Option("--breakdown", help="Show where a step's time goes.")
    ] = False,
    stopping_criterion: Annotated[
        bool,
        typer.Option(
            "--stopping-criterion",
            help="Also time decode with a stopping criterion that never stops it.",
        ),
    ] = False,
    draft: Annotated[
        Draft | None,
        typer.Option(
            help="With mtp, also time decode with three drafts, at a synthetic acceptance. "
            "With lookup, time how a checkpoint repeats a passage, with and without drafts."
        ),
    ] = None,
    with_peers: Annotated[
        bool,
        typer.Option(
            "--peers/--no-peers", help="Also time the unpatched model and, on the CPU, llama.cpp."
        ),
    ] = True,
    device: DeviceOption = None,
    dtype: Annotated[DType | None, dtype_option("bfloat16, or what suits a GGUF file")] = None,
    quantize: QuantizeOption = None,
    sms: SmsOption = None,
    as_json: JsonFlag = False,
    lora: Annotated[
        int,
        typer.Option(
            min=0,
            max=1,
            metavar="N",
            help="With 1, put a random rank-16 LoRA adapter on all projections. It needs PEFT.",
        ),
    ] = 0,
) -> None:
    """Time a model's decode and prefill through model.generate."""
    requests = parse_requests(decode, prefill)
    with_mtp, with_lookup = draft is Draft.MTP, draft is Draft.LOOKUP
    for flag, is_set in {"--stopping-criterion": stopping_criterion, "--draft": with_mtp}.items():
        if is_set and prefill and not decode:
            raise ValueError(f"{flag} times decode, so it needs a --decode case")
    where = find_device(device)
    require_transformers()

    from hotops._bench import model as benchmark
    from hotops._bench.llama_cpp import gguf_bytes
    from hotops._bench.peers import version_of
    from hotops._bench.random_adapters import add_adapter
    from hotops._measuring.machine import confined
    from hotops._models.loading import (
        find_model,
        find_tokenizer,
        offer_any_draft_layer,
        weight_bytes,
    )

    name = DEFAULT_MODELS[where.type] if model is None else model
    tokenizer = find_tokenizer(name) if with_lookup else None
    if not requests and not with_lookup:
        requests = benchmark.DEFAULT_REQUESTS[where.type]
    with confined(where, sms):
        rounding = quantize.value if quantize else None
        loaded = find_model(name, where, dtype.in_torch() if dtype else None, layers, rounding)
        if lora:
            add_adapter(loaded)
        if with_mtp:
            offer_any_draft_layer(loaded, name, rounding)
        report, ceilings = begin_report("model", where, loaded.dtype, sms)
        report["versions"]["transformers"] = version_of("transformers")
        report |= {"model": name, "layers": layers, "weight_bytes": weight_bytes(loaded)}
        report |= {"quantize": rounding, "file_bytes": gguf_bytes(loaded), "lora": lora}
        requests = [x._replace(chunk=chunk) if chunk and x.context > chunk else x for x in requests]
        report["rows"] = benchmark.bench_model(
            loaded,
            requests,
            ceilings,
            steps=tokens,
            with_peers=with_peers,
            with_breakdown=breakdown,
            with_criterion=stopping_criterion,
            with_drafts=with_mtp,
            progress=print_progress,
        )
        if with_lookup:
            print_progress("Repeating a passage, without and with lookup")
            report["rows"].append(benchmark.bench_repeating(loaded, tokenizer, ceilings, tokens))
    finish_report(report, as_json, print_report)


def print_report(report: dict[str, Any]) -> None:
    from hotops._bench.model import WITH_CRITERION
    from hotops._bench.repeating import WITH_LOOKUP

    rows, peers = report["rows"], peers_of(report)
    print_heading(report)
    cut = f", cut to {report['layers']} layers" if report["layers"] else ""
    cut += f", in {report['quantize']}" if report.get("quantize") else ""
    cut += ", with a LoRA adapter" if report.get("lora") else ""
    file = f", from a file of {_gib(report['file_bytes'])}" if report.get("file_bytes") else ""
    print(
        f"{printable(report['model'])}{cut}: {_gib(report['weight_bytes'])} GiB of weights{file}\n"
    )
    figures = ["hotops", *peers, "limit", "of limit", "ms per step", "GB per step", "experts"]
    print_table(["tokens/s", *figures], (_speeds(row, peers) for row in rows), numeric=figures)
    if any(row.get("experts_touched") for row in rows):
        print("The limit counts the experts that the step really touched, shown for a mean layer.")
    for row in rows:
        if "flash_attention" in (result := row["peers"].get("llama.cpp", {})):
            setting = "on" if result["flash_attention"] else "off"
            print(f"llama.cpp is faster at {row['name']} with flash attention {setting}.")
        if kept := share(
            row["peers"].get(WITH_CRITERION, {}).get("tokens_per_s"), row.get("tokens_per_s")
        ):
            print(f"With a stopping criterion, {row['name']} runs at {kept} of its speed.")
        if result := row["peers"].get(WITH_LOOKUP):
            print(
                f"Lookup gives the same text {result['tokens_per_s'] / row['tokens_per_s']:.2f} "
                f"times as fast, at {result['tokens_per_step']:.1f} tokens per step."
            )
    print()
    figures = ["peak", "unpatched peak", "cache and states", "the rest, in decode"]
    print_table(["GiB", *figures], map(_memory, rows), numeric=figures)
    for row in rows:
        if "breakdown" in row:
            print()
            _print_breakdown(row["name"], row["breakdown"])


def _speeds(row: dict[str, Any], peers: list[str]) -> list[str]:
    cells = [row["name"], outcome(row, "tokens_per_s")]
    cells += [beside_hotops(row, peer) for peer in peers]
    if "error" in row:
        return cells
    return [
        *cells,
        figure(row["limit_tokens_per_s"]),
        share(row["tokens_per_s"], row["limit_tokens_per_s"]),
        figure(row["step_us"] / 1e3),
        figure(row["step_bytes"] / 1e9),
        figure(row["experts_touched"]),
    ]


def _gib(size: int | None) -> str:
    return "" if size is None else f"{size / 2**30:.3f}"


def _memory(row: dict[str, Any]) -> list[str]:
    unpatched = row["peers"].get("transformers", {}).get("peak_bytes")
    sizes = row.get("peak_bytes"), unpatched, row.get("past_bytes"), row.get("working_bytes")
    return [row["name"], *map(_gib, sizes)]


def _print_breakdown(name: str, breakdown: dict[str, Any]) -> None:
    if "error" in breakdown:
        print(f"No breakdown of {name}: {breakdown['error']}")
        return
    total = sum(row["us"] for row in breakdown["rows"])
    limit = sum(row["limit_us"] or 0 for row in breakdown["rows"])

    def lines(row: dict[str, Any]) -> Iterator[list[str]]:
        us, calls, kernels = row["us"], row["calls"], row["kernels"]
        yield [
            row["name"],
            str(calls),
            figure(us / calls),
            figure(row["limit_us"] and row["limit_us"] / calls),
            share(row["limit_us"], us),
            figure(us),
            share(us, total),
            next(iter(kernels)) if len(kernels) == 1 else "",
        ]
        if len(kernels) > 1:
            for kernel, part in kernels.items():
                yield ["", "", figure(part / calls), "", "", figure(part), "", kernel]

    rows = [*breakdown["rows"], {"name": "step", "calls": 1, "us": total, "limit_us": limit}]
    figures = ["calls", "us per call", "limit", "of limit", "us per step", "share"]
    cells = (line for row in rows for line in lines({"kernels": {}} | row))
    print_table([name, *figures, "kernel"], cells, numeric=figures)
