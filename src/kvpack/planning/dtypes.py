"""The dtype that a model runs in on given devices, which is also what its unquantized cache holds."""

from typing import Any

from kvpack.backends.selection import MODEL_DTYPES
from kvpack.methods import is_auto
from kvpack.methods.spellings import ALIASES, normalized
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


def running_dtype(asked: Any, saved: str | None, rig: Rig, keeps_float32: bool) -> tuple[str, list[str]]:
    """`asked` is the user's choice or a loaded model's own dtype. Returns the dtype, and why it is not `saved`."""
    if not is_auto(asked):
        if dtype := _canonical(asked):
            return dtype, []
        raise ValueError(f"The model cannot run in the dtype {quoted(str(asked))}. Use one of {list(MODEL_DTYPES)}.")
    if saved != "float16" and (old := next((device for device in rig.devices if device.before_ampere), None)):
        return "float16", [f"The model runs in float16, because {old} has no bfloat16 arithmetic."]
    if saved is None:
        dtype = "float32" if keeps_float32 and rig.on_cpu else "bfloat16"
        return dtype, [f"The config names no dtype, so the model runs in {dtype}; --dtype chooses another."]
    if saved == "float32" and not keeps_float32:
        return "bfloat16", ["A float32 checkpoint is served in bfloat16; --dtype chooses another type."]
    return saved, []
