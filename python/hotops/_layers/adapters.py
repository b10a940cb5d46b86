"""The LoRA adapters of a projection."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from hotops._ops.lora import MOST_SLICES, lora


class LowRank(NamedTuple):
    """One slice of `lora`: what is added to the columns from `start` on."""

    a: Tensor
    b: Tensor
    start: int = 0
    scale: float = 1.0

    @property
    def end(self) -> int:
        return self.start + self.b.shape[1]


@dataclass
class TokenAdapters:
    """Each token's adapter in the step under way, or None if no token has one."""

    indices: Tensor | None = None


class Adapters(NamedTuple):
    calls: Sequence[Sequence[LowRank]] = ()
    by_token: TokenAdapters | None = None  # without it, all slices apply to every token

    @classmethod
    def of(cls, slices: Iterable[LowRank], by_token: TokenAdapters | None) -> "Adapters":
        """Gathers slices into few calls. Those of one call have one dtype, and do not overlap."""
        calls: list[list[LowRank]] = []
        for new in slices:
            for call in calls:
                has_room = len(call) < MOST_SLICES and call[-1].end <= new.start
                if has_room and call[-1].a.dtype == new.a.dtype:
                    call.append(new)
                    break
            else:
                calls.append([new])
        return cls(calls, by_token)

    @property
    def are_active(self) -> bool:
        return bool(self.calls) and (self.by_token is None or self.by_token.indices is not None)

    def added_to(
        self, y: Tensor, x: Tensor, activation: str | None = None, out: Tensor | None = None
    ) -> Tensor:
        """For active adapters. It may overwrite `y`."""
        *others, last = self.calls
        for call in others:
            self._add(call, y, x, None, y)
        return self._add(last, y, x, activation, y if out is None and not activation else out)

    def _add(
        self,
        call: Sequence[LowRank],
        y: Tensor,
        x: Tensor,
        activation: str | None,
        out: Tensor | None,
    ) -> Tensor:
        a, b, starts, scales = zip(*call, strict=True)
        indices = None if self.by_token is None else self.by_token.indices
        return lora(
            x, y, a, b, indices, scales=scales, starts=starts, activation=activation, out=out
        )
