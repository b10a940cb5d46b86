"""`hotops chat`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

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
from hotops._cli.output import print_progress

_CLEAR = "/clear"
_KEYS = f"Ctrl-C stops an answer, {_CLEAR} starts a new conversation, and Ctrl-D quits."


def chat(
    model: CheckpointArgument,
    system: SystemOption = None,
    max_new_tokens: MaxNewTokensOption = 2048,
    temperature: TemperatureOption = None,
    top_p: TopPOption = None,
    top_k: TopKOption = None,
    seed: SeedOption = 0,
    device: DeviceOption = None,
    dtype: CheckpointDTypeOption = None,
    quantize: QuantizeOption = None,
    draft: DraftOption = None,
) -> None:
    """Talk with a model. Each line is a message; Ctrl-C stops an answer, and Ctrl-D quits."""
    options = generation_options(max_new_tokens, temperature, top_p, top_k)
    where = find_device(device)
    require_transformers()

    import torch

    from hotops._models.answers import warm_up
    from hotops._models.conversation import Conversation
    from hotops._models.prompts import Prompter, PromptError, opening_messages

    prompter = Prompter(model)
    if not prompter.has_chat_template:
        raise ValueError(f"{model} has no chat template; `hotops generate` continues plain text")
    # A template that refuses a system message says so now, before the weights load.
    greeting = prompter.prompt([*opening_messages(system), {"role": "user", "content": "Hi"}])
    loaded = load_patched(model, where, dtype, quantize)
    options |= draft_options(draft, model, loaded, quantize)
    warm_up(loaded, greeting, options)
    torch.manual_seed(seed)

    conversation = Conversation(loaded, prompter, system)
    for line in _typed_lines() if sys.stdin.isatty() else sys.stdin:
        if line.strip() == _CLEAR:
            conversation = Conversation(loaded, prompter, system)
        elif line.strip():
            try:
                with _stop_on_interrupt() as criterion:
                    turn = conversation.reply(
                        line.rstrip("\r\n"), options | {"stopping_criteria": [criterion]}
                    )
            except PromptError as error:
                if not sys.stdin.isatty():
                    raise
                print_progress(f"hotops: {error}. Try another message, or {_CLEAR}.")
            else:
                print_progress(
                    f"[{describe_speed(turn.answer, max_new_tokens)}; "
                    f"{turn.cached_tokens} of {turn.prompt_tokens} prompt tokens were cached]"
                )


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and a history)

    print_progress(_KEYS)
    while True:
        try:
            print_progress("")
            yield input("> ")
        except KeyboardInterrupt:
            print_progress("")
            print_progress(_KEYS)
        except EOFError:
            print_progress("")
            return


@contextmanager
def _stop_on_interrupt() -> Iterator[Any]:
    """A stopping criterion that Ctrl-C sets off. A second Ctrl-C interrupts as usual.

    The answer then ends between two steps, so the cache agrees with the text.
    """
    import torch

    is_interrupted = False

    def on_interrupt(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        signal.signal(signal.SIGINT, usual)

    def was_interrupted(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.full((len(tokens),), is_interrupted, device=tokens.device)

    usual = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield was_interrupted
    finally:
        signal.signal(signal.SIGINT, usual)
