"""Turns messages into a checkpoint's tokens, and its tokens back into text."""

import math
from collections.abc import Sequence
from typing import Any

import jinja2
import transformers

from hotops._loading.routes import open_checkpoint, split_gguf_name
from hotops._models.adapters import base_of, tokenizer_of
from hotops._models.loading import loading

Message = dict[str, str]


class PromptError(ValueError):
    """The model cannot take these messages, but may take others."""


def opening_messages(system: str | None) -> list[Message]:
    return [] if system is None else [{"role": "system", "content": system}]


class Prompter:
    """Needs no weights, so a prompt can be refused before they are loaded."""

    def __init__(self, name: str) -> None:
        self._name = name
        with loading(name):
            base, words = base_of(name), tokenizer_of(name)
        with loading(base):
            if split_gguf_name(base)[1] and (checkpoint := open_checkpoint(base)):
                config, self._tokenizer = checkpoint.config, checkpoint.tokenizer()
            else:
                config = transformers.AutoConfig.from_pretrained(base).get_text_config()
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(words)
        self.context_length: float = getattr(config, "max_position_embeddings", math.inf)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The tokens that ask for an answer to `messages`."""
        try:  # A tokenizer would not say which byte is wrong.
            "".join(message["content"] for message in messages).encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"the prompt is not UTF-8 text: {error}") from error
        if self.has_chat_template:
            tokens = self._render(messages, add_generation_prompt=True)
        elif len(messages) == 1:
            tokens = self._tokenizer(messages[0]["content"])["input_ids"]
        else:
            raise PromptError(f"{self._name} has no chat template, so it takes no system message")
        if not tokens:
            raise PromptError("the prompt is empty")
        if len(tokens) > self.context_length:
            raise PromptError(
                f"the prompt has {len(tokens)} tokens, but {self._name} takes {self.context_length}"
            )
        return tokens

    def history(self, messages: Sequence[Message]) -> list[int]:
        """The tokens of `messages` alone, without those that open an answer."""
        return self._render(messages, add_generation_prompt=False)

    def text(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def printer(self) -> Any:
        """A streamer that prints an answer as it comes."""
        return transformers.TextStreamer(
            self._tokenizer, skip_prompt=True, skip_special_tokens=True
        )

    def _render(self, messages: Sequence[Message], **options: bool) -> list[int]:
        try:
            return list(self._tokenizer.apply_chat_template(messages, **options)["input_ids"])
        except jinja2.TemplateError as error:
            raise PromptError(f"the chat template of {self._name} failed: {error}") from error
