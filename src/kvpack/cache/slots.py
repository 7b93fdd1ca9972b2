"""What each sequence holds outside the pools: its exact rows and its statistics."""

import torch
from torch import Tensor

from kvpack.cache.config import LayerConfig
from kvpack.codecs.statistics import fold_moment, moment_size
from kvpack.pages import EXACT_ROWS


class Slots:
    """`tensors` has those of "keys", "values", "balance" and "moment" that the format needs, each [slots, ...]."""

    def __init__(self, config: LayerConfig, count: int, device: torch.device) -> None:
        self.config = config
        shapes: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
        if config.format.keys.exact_rows:
            shapes["keys"] = config.dtype, (EXACT_ROWS, config.key_dim)
        if config.format.values.exact_rows:
            shapes["values"] = config.dtype, (EXACT_ROWS, config.value_dim)
        if config.format.keys.statistics:
            shapes["balance"] = torch.float32, (config.key_dim,)
            shapes["moment"] = torch.float32, (moment_size(config.key_dim),)
        with torch.inference_mode(False):
            self.tensors: dict[str, Tensor] = {
                name: torch.zeros(count, config.kv_heads, *shape, dtype=dtype, device=device)
                for name, (dtype, shape) in shapes.items()
            }
        for slot in range(count):
            self.reset_statistics(slot)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def reset_statistics(self, slot: int) -> None:
        if "balance" in self.tensors:
            balance, moment = self.config.calibration.balance, self.config.calibration.query_moment
            self.tensors["balance"][slot] = 0 if balance is None else balance.detach()
            self.tensors["moment"][slot] = 0 if moment is None else fold_moment(moment.detach())

    def select(self, sources: list[int], count: int) -> list[int]:
        """The slots of new sequences that continue those in `sources`, out of `count`. Only repeats are copied."""
        if len(sources) != count:
            with torch.inference_mode(False):
                self.tensors = {name: tensor[sources] for name, tensor in self.tensors.items()}
            return list(range(len(sources)))
        unused = sorted(set(range(count)) - set(sources))
        slots: list[int] = []
        for source in sources:
            slots.append(unused.pop() if source in slots else source)
            if slots[-1] != source:
                for tensor in self.tensors.values():
                    tensor[slots[-1]] = tensor[source]
        return slots
