"""What the benchmarks' commands share."""

from collections.abc import Callable
from dataclasses import asdict
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotops._cli.output import figure, print_json, print_progress, printable

if TYPE_CHECKING:
    import torch

    from hotops._bench.ceilings import Ceilings
    from hotops._measuring.requests import Request

REPORT_FORMAT = 1

SmsOption = Annotated[
    int | None,
    typer.Option(min=1, help="Use only this many of the GPU's SMs, to imitate a smaller card."),
]
DEFAULT_MODELS = {"cuda": "qwen3.6-35b-a3b", "cpu": "smollm2-135m"}


class Draft(str, Enum):
    MTP = "mtp"


def _requests_option(phase: str) -> Any:
    return typer.Option(
        metavar="BATCHxCONTEXT",
        help=f"Time {phase} at this size: 16x1K is 16 sequences of 1,024 tokens. May be repeated.",
    )


ModelArgument = Annotated[
    str | None,
    typer.Argument(
        help="A checkpoint, a GGUF file, or a built-in model shape that gets random weights: "
        "qwen3.6-35b-a3b (the default on a GPU), qwen3-30b-a3b, llama-3.1-8b, qwen3-0.6b "
        "or smollm2-135m (the default on the CPU)."
    ),
]
DecodeOption = Annotated[list[str] | None, _requests_option("decode")]
PrefillOption = Annotated[list[str] | None, _requests_option("prefill")]
TokensOption = Annotated[
    int | None, typer.Option(min=1, help="The number of decode steps to time.")
]
LayersOption = Annotated[
    int | None, typer.Option(min=1, help="Give a built-in shape this many layers.")
]


def parse_requests(decode: list[str] | None, prefill: list[str] | None) -> list["Request"]:
    from hotops._measuring.requests import Request

    phases = {"decode": decode, "prefill": prefill}
    return [Request.parse(phase, text) for phase, texts in phases.items() for text in texts or ()]


def begin_report(
    kind: str, device: "torch.device", dtype: "torch.dtype", sms: int | None
) -> tuple[dict[str, Any], "Ceilings"]:
    """Describes the machine and measures its ceilings."""
    from hotops._bench.ceilings import measure_ceilings
    from hotops._control import is_batch_invariant
    from hotops._measuring.machine import describe

    report = {"format": REPORT_FORMAT, "kind": kind, **describe(device)}
    print_progress(f"Measuring the ceilings of {report['device']}")
    ceilings = measure_ceilings(device, dtype)
    report |= {"dtype": str(dtype).removeprefix("torch."), "sms": sms, "ceilings": asdict(ceilings)}
    report["batch_invariant"] = is_batch_invariant()
    return report, ceilings


def finish_report(
    report: dict[str, Any], as_json: bool, print_text: Callable[[dict[str, Any]], None]
) -> None:
    """Prints the report. The status is 1 if hotops itself failed on a row."""
    if as_json:
        print_json(report)
    else:
        print_text(report)
        for row in report["rows"]:
            for name, result in {"hotops": row, **row["peers"]}.items():
                if "error" in result:
                    print(printable(f"{name} failed on {row['name']}: {result['error']}"))
    if any("error" in row for row in report["rows"]):
        raise typer.Exit(1)


def peers_of(report: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(peer for row in report["rows"] for peer in row["peers"]))


def print_heading(report: dict[str, Any]) -> None:
    ceilings = report["ceilings"]
    part = f", {report['sms']} SMs" if report["sms"] else ""
    int8 = f", or at {figure(ceilings['int8_tops'])} in int8" if ceilings.get("int8_tops") else ""
    fp8 = f", or at {figure(ceilings['fp8_tflops'])} in FP8" if ceilings.get("fp8_tflops") else ""
    print(
        f"{report['device']}{part}, {report['dtype']}: reads {figure(ceilings['read_gbps'])} GB/s, "
        f"copies {figure(ceilings['copy_gbps'])} GB/s, "
        f"multiplies at {figure(ceilings['matmul_tflops'])} TFLOP/s{int8}{fp8}"
    )
    if faster := ceilings["tensor_core_read_gbps"]:
        print(f"Those are the portable tier's plain loads; cuBLAS reads {figure(faster)} GB/s.")
    if report.get("batch_invariant"):
        print("hotops ran with batch invariance on.")
    print()


def share(part: float | None, whole: float | None) -> str:
    return f"{part / whole:.0%}" if part and whole else ""


def outcome(result: dict[str, Any] | None, key: str) -> str:
    """A measurement's cell: blank where there is none."""
    if result is None:
        return ""
    return "failed" if "error" in result else figure(result[key])


def beside_hotops(row: dict[str, Any], peer: str) -> str:
    """A peer's tokens/s, and how many times as fast hotops is."""
    result = row["peers"].get(peer)
    cell = outcome(result, "tokens_per_s")
    if result is None or "error" in result or "error" in row:
        return cell
    return f"{cell} ({row['tokens_per_s'] / result['tokens_per_s']:.2f}x)"
