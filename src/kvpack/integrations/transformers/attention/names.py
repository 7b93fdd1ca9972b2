"""Our names in transformers' registries, and the stock functions that they stand in for."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from kvpack.plumbing.private_transformers import attention_of

Attention = Callable[..., tuple[Tensor, Tensor | None]]

#: By the implementation that each falls back to. transformers reads meaning into a name with "sdpa" or "flash" in it.
NAME_FOR = {"sdpa": "kvpack", "eager": "kvpack_eager"}
STOCK_OF = {name: stock for stock, name in NAME_FOR.items()}


class AttentionName(str):
    """One of our names that also equals the name of the stock function that it stands in for.

    Some models compare the name with "sdpa" and "eager" to choose what they hand to attention. Under any other name,
    they leave their sparse mask to a kernel that is not there, and are silently wrong. Traceable models do not, and
    have the plain string.
    """

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True or other == ("eager" if "eager" in self else "sdpa")

    def __ne__(self, other: object) -> bool:
        return str.__eq__(self, other) is not True and other != ("eager" if "eager" in self else "sdpa")


def is_traceable(config: Any) -> bool:
    name = attention_of(config)
    return type(name) is str and name in STOCK_OF


@cache
def eager_function(module_class: Any) -> Attention:
    """Each model has its own, which its attention module names but does not hand over."""
    for owner in module_class.__mro__:
        for member in vars(owner).values():
            if inspect.isfunction(member):
                function = inspect.unwrap(member)
                for name in function.__code__.co_names:
                    if "eager_attention" in name and callable(function.__globals__.get(name)):
                        return function.__globals__[name]
    raise ValueError(f"Cannot find the eager attention of {module_class.__name__}. Load it with another attention.")
