"""The dtype that a model runs in on given devices, which is also what its unquantized cache holds."""

from typing import Any

from kvpack.backends.selection import MODEL_DTYPES
from kvpack.methods import is_auto
from kvpack.methods.spellings import ALIASES, normalized
from kvpack.planning.engines.base import Engine
from kvpack.planning.hardware.rig import Rig
from kvpack.planning.model.checkpoint import Checkpoint
from kvpack.planning.model.text_config import nested_configs
from kvpack.planning.model.weights import stored_dtype
from kvpack.plumbing.text import quoted


def _canonical(dtype: Any) -> str | None:
    name = normalized(str(dtype))
    return name if (name := ALIASES.get(name, name)) in MODEL_DTYPES else None


def checkpoint_dtype(checkpoint: Checkpoint) -> str | None:
    stated = (part.word(key) for part in nested_configs(checkpoint.config) for key in ("dtype", "torch_dtype"))
    return next(filter(None, map(_canonical, stated)), None) or stored_dtype(checkpoint.folder)


def running_dtype(asked: Any, saved: str | None, rig: Rig, engine: Engine, model_type: str | None) -> tuple[str, str]:
    """`asked` is the user's choice or a loaded model's own dtype. Returns the dtype, and why it is not `saved`."""
    if not is_auto(asked):
        if dtype := _canonical(asked):
            return dtype, ""
        raise ValueError(f"The model cannot run in the dtype {quoted(str(asked))}. Use one of {list(MODEL_DTYPES)}.")
    old = next((device for device in rig.devices if device.before_ampere), None)
    if (old or saved == "float16") and model_type in engine.no_float16:
        return "float32" if old else "bfloat16", f"it can overflow in float16 and {engine.title} forbids that"
    if old and saved != "float16":
        return "float16", f"{old} has no bfloat16 arithmetic"
    if saved is None:
        return "float32" if rig.on_cpu and not engine.serves else "bfloat16", "the config names no dtype"
    if saved == "float32" and engine.serves:
        return "bfloat16", "float32 checkpoints are served in 16 bits"
    return saved, ""
