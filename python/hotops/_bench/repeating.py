"""Times drafts by lookup at their real acceptance: a model is asked to repeat a passage."""

import warnings
from typing import Any

import torch
from torch import Tensor

from hotops._measuring.timing import Stopwatch
from hotops._transformers.pacing import tokens_of_each_step

WITH_LOOKUP = "hotops with lookup"
_DRAFTS = 11
_RUNS = 3

_PASSAGE = (
    "The ferry to Marrow Island leaves the old harbour at seven every morning, unless the fog is "
    "too thick to see the lighthouse. It carries the mail, two crates of bread, and whoever has "
    "business with the island's ninety inhabitants. The crossing takes fifty minutes in calm "
    "weather. Most passengers stay in the cabin, where the captain's sister sells coffee and "
    "keeps a list of the birds that people claim to have seen. On the island, a single road "
    "climbs from the pier to the school, passes the chapel, and ends at a field of sheep. The "
    "teacher also runs the post office, and the doctor visits on the first Tuesday of each month. "
    "In autumn, storms can stop the boat for a week, so every household stores flour, candles and "
    "dried fish in its cellar. Visitors often ask why anyone stays. The islanders usually answer "
    "by pointing at the evening sky, and then they change the subject. The last boat returns at "
    "half past five, and it has never waited for anybody."
)
_TASK = "Repeat the following text exactly, word for word.\n\n"


def repeating_task(tokenizer: Any) -> tuple[Tensor, int]:
    """The prompt, and how many tokens to ask for. The answer's first words are given."""
    prompt = f"{_TASK}{_PASSAGE}\n\n"
    is_chat = bool(tokenizer.chat_template)
    if is_chat:
        message = {"role": "user", "content": prompt.strip()}
        prompt = tokenizer.apply_chat_template(
            [message], add_generation_prompt=True, tokenize=False, enable_thinking=False
        )
    opening, comma, rest = _PASSAGE.partition(",")
    tokens = tokenizer(prompt + opening, add_special_tokens=not is_chat).input_ids
    return torch.tensor([tokens]), len(tokenizer(comma + rest, add_special_tokens=False).input_ids)


def time_repeating(model: Any, prompt: Tensor, new_tokens: int) -> dict[str, Any]:
    """Greedy decoding without and with lookup. Raises unless both give the same text."""

    def decode(**options: Any) -> tuple[float, Tensor]:
        stopwatch, tokens = Stopwatch(), prompt.to(model.device)
        text = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            do_sample=False,
            streamer=stopwatch,
            **options,
        )
        return (new_tokens - 1) / (stopwatch.times[-1] - stopwatch.times[1]), text

    plain = drafted = 0.0
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="hotops.* loop")
        for _ in range(_RUNS):  # in turns, because a machine's speed drifts
            speed, expected = decode()
            plain = max(plain, speed)
            with tokens_of_each_step() as steps:
                speed, text = decode(prompt_lookup_num_tokens=_DRAFTS)
            drafted = max(drafted, speed)
            if not torch.equal(text, expected):
                raise RuntimeError(
                    "lookup changed the text; HOTOPS_BATCH_INVARIANT=1 rules out rounding"
                )
    with_lookup = {"tokens_per_s": drafted, "tokens_per_step": sum(steps) / len(steps)}
    return {"tokens_per_s": plain, "step_us": 1e6 / plain, "peers": {WITH_LOOKUP: with_lookup}}
