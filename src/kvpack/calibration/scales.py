"""Static scales from any source, before they are matched with a plan."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kvpack.methods.pages import Side
from kvpack.plumbing.text import quoted

SIDES: tuple[Side, Side] = ("keys", "values")


@dataclass
class Scales:
    source: str  # as a message names it
    #: (layer, side) -> float32 [1] or [kv_heads]. Real value = stored value * scale.
    found: dict[tuple[int, Side], Tensor] = field(default_factory=dict)
    #: What the source declares and no cache can use: why -> the names.
    ignored: dict[str, list[str]] = field(default_factory=dict)

    def ignore(self, name: str, why: str) -> None:
        if name not in self.ignored.setdefault(why, []):
            self.ignored[why].append(name)


def checked_scale(value: Any, kv_heads: int, where: str) -> Tensor:
    """A tensor, a number or a number in quotes, as float32 [1] or [kv_heads]. `where` begins the refusal."""
    try:
        if isinstance(value, bool):
            raise TypeError
        numbers = value.detach() if isinstance(value, Tensor) else torch.tensor(float(value))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{where} is {quoted(value)}; expected a positive number such as 0.02.") from None
    numbers = numbers.to("cpu", torch.float32, copy=True).flatten()
    if len(numbers) not in (1, kv_heads):
        raise ValueError(f"{where} has {len(numbers)} numbers; expected 1, or one for each of {kv_heads} KV heads.")
    if len(bad := numbers[~(numbers.isfinite() & (numbers > 0))]):
        raise ValueError(f"{where} is {bad[0].item():g}; a scale must be positive and finite, such as 0.02.")
    return numbers
