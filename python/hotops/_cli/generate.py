"""`hotops generate`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from hotops._cli.answering import (
    CheckpointArgument,
    CheckpointDTypeOption,
    DraftOption,
    MaxNewTokensOption,
    SeedOption,
    SystemOption,
    TemperatureOption,
    TopKOption,
    TopPOption,
    describe_speed,
    draft_options,
    generation_options,
    load_patched,
)
from hotops._cli.options import DeviceOption, QuantizeOption, find_device, require_transformers
from hotops._cli.output import JsonFlag, figure, print_json, print_progress, print_table


def generate(
    model: CheckpointArgument,
    prompt: Annotated[
        str, typer.Argument(help="What to ask the model, or - to read it from standard input.")
    ],
    compare: Annotated[
        bool,
        typer.Option("--compare", help="Compare speed, logits and text with the unpatched model."),
    ] = False,
    system: SystemOption = None,
    max_new_tokens: MaxNewTokensOption = 256,
    temperature: TemperatureOption = None,
    top_p: TopPOption = None,
    top_k: TopKOption = None,
    seed: SeedOption = 0,
    device: DeviceOption = None,
    dtype: CheckpointDTypeOption = None,
    quantize: QuantizeOption = None,
    draft: DraftOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer one prompt. The answer goes to standard output, and its speed to standard error."""
    plain = generation_options(max_new_tokens, temperature, top_p, top_k)
    where = find_device(device)
    require_transformers()

    import torch

    from hotops import unpatch
    from hotops._measuring.machine import describe
    from hotops._models import answers
    from hotops._models.prompts import Prompter, opening_messages

    prompter = Prompter(model)
    question = {"role": "user", "content": _read_input() if prompt == "-" else prompt}
    tokens = prompter.prompt([*opening_messages(system), question])
    loaded = load_patched(model, where, dtype, quantize)
    options = plain | draft_options(draft, model, loaded, quantize)

    def seeded_answer(options: answers.Options, printer: Any = None) -> answers.Answer:
        torch.manual_seed(seed)
        return answers.answer(loaded, tokens, options, printer)

    def facts(answer: answers.Answer) -> dict[str, Any]:
        return {"text": prompter.text(answer.tokens), "new_tokens": len(answer.tokens)}

    answers.warm_up(loaded, tokens, options)
    answer = seeded_answer(options, None if as_json else prompter.printer())
    report = {
        "model": model,
        **describe(where),
        "dtype": str(loaded.dtype).removeprefix("torch."),
        "prompt_tokens": len(tokens),
        **facts(answer),
        **answer.speed(),
    }
    if compare:
        print_progress("Timing the model with hotops")
        logits = answers.logits_of(loaded, tokens, answer.tokens)
        report |= answers.steady_speed(loaded, tokens, options)
        unpatch(loaded)
        print_progress("Timing the unpatched model")
        report["unpatched"] = facts(seeded_answer(plain))
        report["unpatched"] |= answers.steady_speed(loaded, tokens, plain)
        report["timed_tokens"] = answers.TIMED_TOKENS
        unpatched_logits = answers.logits_of(loaded, tokens, answer.tokens)
        report["logits"] = answers.logit_difference(logits, unpatched_logits)

    if as_json:
        print_json(report)
    elif compare:
        with redirect_stdout(sys.stderr):
            _print_comparison(report)
    else:
        speed = describe_speed(answer, max_new_tokens)
        print_progress(f"{speed}; {report['dtype']} on {report['device']}")


def _read_input() -> str:
    try:
        text = sys.stdin.buffer.read().decode().removesuffix("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is not UTF-8 text: {error}") from error
    if not text:
        raise ValueError("standard input is empty")
    return text


def _print_comparison(report: dict[str, Any]) -> None:
    unpatched, logits = report["unpatched"], report["logits"]
    figures = ["tokens/s", "first token, ms"]
    rows = [
        [name, figure(run["tokens_per_s"]), figure(run["first_token_ms"])]
        for name, run in (("hotops", report), ("unpatched", unpatched))
    ]
    print(
        f"\n{report['dtype']} on {report['device']}, "
        f"timed over {report['timed_tokens']} tokens after a warm-up\n"
    )
    print_table(["", *figures], rows, numeric=figures)
    print(
        f"\nOver this answer the logits differ by at most {logits['largest']:.3g}, and by "
        f"{logits['relative']:.2%} of their norm.\nThe likeliest token is the same at "
        f"{logits['same_likeliest']:.0%} of the steps."
    )
    if unpatched["text"] == report["text"]:
        print("The unpatched model gives the same answer.")
    else:
        print(f"The unpatched model answers:\n{unpatched['text']}")
