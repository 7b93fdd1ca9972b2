"""Everything about a layer's cache that is fixed before its first token."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kvpack.backends.call import FrozenStatistics
from kvpack.codecs.statistics import freeze, moment_size
from kvpack.methods import LayerFormat
from kvpack.methods.pages import EXACT_ROWS


@dataclass(frozen=True)
class LayerCalibration:
    """What is known about a layer beforehand. Formats ignore the parts that they have no use for."""

    key_scale: Tensor | float = 1.0  # one number, or one for each KV head; real value = stored value * scale
    value_scale: Tensor | float = 1.0
    balance: Tensor | None = None  # [kv_heads, head_dim], in place of the one from the first two pages
    query_moment: Tensor | None = None  # [kv_heads, head_dim, head_dim]: a sum of q q^T that later queries add to
    #: The balance and the moment, both needed, serve every sequence as they are, and are held once.
    frozen: bool = False

    def frozen_on(self, device: torch.device) -> FrozenStatistics:
        """Factored once for each device, however many caches use them."""
        if self.balance is None or self.query_moment is None:
            raise ValueError("Frozen statistics need both a balance and a query moment.")
        if device not in self._factored:
            parts = freeze(self.balance.detach().cpu().float(), self.query_moment.detach().cpu().float())
            self._factored[device] = FrozenStatistics(*(part.to(device).contiguous() for part in parts))
        return self._factored[device]

    @cached_property
    def _factored(self) -> dict[torch.device, FrozenStatistics]:
        return {}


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
    #: MLA's absorbed form, as in `PagedKV.latent`.
    latent: bool = False

    def __post_init__(self) -> None:
        sizes = {"kv_heads": self.kv_heads, "head_dim": self.key_dim, "value_dim": self.value_dim}
        if self.max_tokens is not None:
            sizes["max_tokens"] = self.max_tokens
        for name, size in sizes.items():
            if isinstance(size, bool) or not isinstance(size, int) or size < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {size!r}.")
        if self.latent and self.kv_heads != 1:
            raise ValueError(f"A latent cache has one KV head, not {self.kv_heads}.")
        self._check_calibration()

    @cached_property
    def query_dim(self) -> int:
        return self.key_dim + self.value_dim if self.latent else self.key_dim

    @property
    def output_dim(self) -> int:
        return self.key_dim if self.latent else self.value_dim

    @property
    def frozen(self) -> bool:
        return self.calibration.frozen and self.format.keys.statistics and not self.latent

    @property
    def block_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The last two axes of the key pool and of the value pool."""
        return (
            self.format.keys.block_shape(self.kv_heads, self.key_dim, "keys"),
            self.format.values.block_shape(self.kv_heads, self.value_dim, "values"),
        )

    @property
    def slot_layout(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """What each KV head of a sequence keeps outside the pools."""
        layout: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
        if self.format.keys.exact_rows:
            layout["keys"] = self.dtype, (EXACT_ROWS, self.key_dim)
        if self.format.values.exact_rows:
            layout["values"] = self.dtype, (EXACT_ROWS, self.value_dim)
        if self.format.keys.statistics and not self.frozen:
            layout["balance"] = torch.float32, (self.key_dim,)
            if not self.latent:
                layout["moment"] = torch.float32, (moment_size(self.key_dim),)
        return layout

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
