"""Everything about a layer's cache that is fixed before its first token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvpack.methods import LayerFormat


@dataclass(frozen=True)
class LayerCalibration:
    """What is known about a layer beforehand. Formats ignore the parts that they have no use for."""

    key_scale: Tensor | float = 1.0  # one number, or one for each KV head; real value = stored value * scale
    value_scale: Tensor | float = 1.0
    balance: Tensor | None = None  # [kv_heads, head_dim], in place of the one from the first two pages
    query_moment: Tensor | None = None  # [kv_heads, head_dim, head_dim]: a sum of q q^T that later queries add to
    #: The balance and the moment, both needed, serve every sequence as they are, and are held once.
    frozen: bool = False


@dataclass(frozen=True)
class LayerConfig:
    format: LayerFormat
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    layer: int
    max_tokens: int | None
    calibration: LayerCalibration

    def __post_init__(self) -> None:
        sizes = {"kv_heads": self.kv_heads, "head_dim": self.key_dim, "value_dim": self.value_dim}
        if self.max_tokens is not None:
            sizes["max_tokens"] = self.max_tokens
        for name, size in sizes.items():
            if isinstance(size, bool) or not isinstance(size, int) or size < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {size!r}.")
        self._check_calibration()

    def static_scales(self) -> tuple[Tensor, Tensor]:
        """float32 [kv_heads], for the keys and for the values."""
        key_scale, value_scale = (
            torch.as_tensor(scale, dtype=torch.float32).detach().flatten().expand(self.kv_heads).contiguous()
            for scale in (self.calibration.key_scale, self.calibration.value_scale)
        )
        return key_scale, value_scale

    def _check_calibration(self) -> None:
        known, heads, width = self.calibration, self.kv_heads, self.key_dim
        for name, scale in (("key scale", known.key_scale), ("value scale", known.value_scale)):
            numbers = torch.as_tensor(scale, dtype=torch.float32).flatten()
            if len(numbers) not in (1, heads):
                raise ValueError(f"Layer {self.layer} needs 1 or {heads} numbers as its {name}, not {len(numbers)}.")
            self._check_positive(name, numbers)
        for name, tensor, shape in (
            ("balance", known.balance, (heads, width)),
            ("query moment", known.query_moment, (heads, width, width)),
        ):
            if tensor is not None and tensor.shape != shape:
                raise ValueError(f"Layer {self.layer} needs a {name} of shape {shape}, not {tuple(tensor.shape)}.")
        if known.balance is not None:
            self._check_positive("balance", known.balance)

    def _check_positive(self, name: str, numbers: Tensor) -> None:
        if len(bad := numbers[~(numbers.isfinite() & (numbers > 0))]):
            raise ValueError(f"The {name} of layer {self.layer} must be positive and finite, not {bad[0].item()}.")
