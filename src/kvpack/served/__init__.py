"""A cache under another's scheduler, which owns the blocks and shares them between requests. It imports no engine.

A shared page must mean the same to every request. So it is encoded in the step that fills it, with statistics that are
frozen for the whole model. Its owner goes on reading it from the exact rows for one more page.
"""

from kvpack.served.cache import TOKENS_AFTER_HIT, Arrival, ServedCache
from kvpack.served.layers import ServedLayer, served_layers
from kvpack.served.memory import Place
from kvpack.served.passes import Call

__all__ = ["TOKENS_AFTER_HIT", "Arrival", "Call", "Place", "ServedCache", "ServedLayer", "served_layers"]
