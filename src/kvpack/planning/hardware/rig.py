"""Which of the visible devices take part, and how the model is split over them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvpack.planning.hardware.detection import detect_devices, devices_of, host_memory
from kvpack.planning.hardware.devices import CPU, MAX_DEVICES, Device, describe_devices, parse_devices
from kvpack.planning.model.checkpoint import is_loaded
from kvpack.planning.model.layers import LayerGeometry
from kvpack.planning.model.section import whole_number
from kvpack.plumbing.text import quoted

PARALLEL_FLAGS = ("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size")


@dataclass(frozen=True)
class Rig:
    #: Ordered by replica, then pipeline stage, then tensor rank.
    devices: tuple[Device, ...]
    tensor: int
    pipeline: int
    data: int
    #: Each device's number among the visible ones, as in "cuda:1".
    ordinals: tuple[int, ...]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    #: The other parallel sizes that the same devices allow, where the choice is left to the plan.
    alternatives: tuple[tuple[int, int, int], ...] = ()

    @property
    def vendor(self) -> str:
        """Of the first device, which is the one that the servers go by."""
        return self.devices[0].vendor

    @property
    def on_cpu(self) -> bool:
        return all(device.vendor == "cpu" for device in self.devices)

    @property
    def memory(self) -> int | None:
        """Of one replica. None if that of any device is unknown."""
        sizes = [device.memory or 0 for device in self.devices]
        return sum(sizes[: self.tensor * self.pipeline]) if all(sizes) else None

    @property
    def takes_first_devices(self) -> bool:
        return self.ordinals == tuple(range(len(self.ordinals)))

    @property
    def kinds(self) -> list[Device]:
        """One device of each architecture."""
        return list({device.architecture: device for device in self.devices}.values())

    def __str__(self) -> str:
        sizes = zip(("-tp", "-pp", "-dp"), (self.tensor, self.pipeline, self.data), strict=True)
        flags = " ".join(f"{flag} {size}" for flag, size in sizes if size > 1)
        return describe_devices(device.name for device in self.devices) + (f" with {flags}" if flags else "")


def assemble_rig(
    model: Any, devices: Any, sizes: Sequence[Any], layers: Sequence[LayerGeometry], splits_heads: bool
) -> Rig:
    """`sizes` are the tensor, pipeline and data parallel sizes, each None if it was not given."""
    given = [whole_number(flag, size, MAX_DEVICES) for flag, size in zip(PARALLEL_FLAGS, sizes, strict=True)]
    placed = devices is None and is_loaded(model)
    visible, warnings, ordinals = (devices_of(model), [], None) if placed else _visible_devices(devices)
    rank = None if placed or len(visible) == 1 else _environment_number("LOCAL_RANK")

    tensor, pipeline, data = (size or 1 for size in given)
    if any(given):
        count = tensor * pipeline * data
        asked = " with ".join(f"{flag} {size}" for flag, size in zip(PARALLEL_FLAGS, given, strict=True) if size)
    else:
        count = len(visible) if rank is None else _environment_number("LOCAL_WORLD_SIZE") or 1
        asked = f"LOCAL_WORLD_SIZE={count}"
    if count > len(visible):
        raise ValueError(f"{asked} needs {count} devices, but {len(visible)} can be seen: {describe_devices(visible)}.")
    # Every rank of one group sees the same devices here, so that all of them decide alike.
    first = (rank or 0) // count * count
    if first + count > len(visible):
        raise ValueError(f"LOCAL_RANK={rank} needs device {first + count - 1}, but only {len(visible)} can be seen.")

    if problem := _why_not_split(tensor, layers):
        fitting = [size for size in range(1, len(visible) + 1) if not _why_not_split(size, layers)]
        raise ValueError(f"--tensor-parallel-size {tensor} does not fit: {problem}. Sizes that fit: {fitting}.")
    if pipeline > len(layers):
        raise ValueError(f"--pipeline-parallel-size {pipeline} does not fit: the model has {len(layers)} layers.")

    notes = [f"No parallel size was given, so {count} devices take part."] if count > 1 and not any(given) else []
    if idle := len(visible) - count:
        cause = asked if rank is None else f"LOCAL_RANK={rank}"
        notes.append(f"With {cause}, {idle} of the {len(visible)} visible devices take no part and do not count.")
    taken = slice(first, first + count)
    numbers = tuple((ordinals or range(len(visible)))[taken])
    rig = Rig(tuple(visible[taken]), tensor, pipeline, data, numbers, tuple(notes), tuple(warnings))
    return rig if any(given) else split(rig, layers, splits_heads)


def with_memory(rig: Rig, memory: int | None) -> Rig:
    """`memory` is the bytes of each device, in place of what it is known to have."""
    hosts = rig.devices.count(CPU)
    own = host_memory() // hosts if hosts and memory is None else None
    devices = tuple(replace(one, memory=memory or (own if one == CPU else one.memory)) for one in rig.devices)
    return replace(rig, devices=devices)


def _visible_devices(devices: Any) -> tuple[list[Device], list[str], list[int] | None]:
    """With warnings, and the devices' numbers if they were named by those."""
    spelling = ",".join(map(str, devices)) if isinstance(devices, list | tuple) else str(devices)
    names = [name.strip().lower() for name in spelling.split(",", MAX_DEVICES)]
    if devices is None or names == ["auto"]:
        return *detect_devices(), None
    if not all(re.fullmatch(r"(cuda|gpu)(:[0-9]{1,4})?", name) for name in names):
        return parse_devices(devices), [], None
    found, warnings = detect_devices()
    chosen: list[int] = []
    for name in names:  # torch's names for this machine's cards
        index = name.partition(":")[2]
        if int(index or 0) >= len(found) or found[0].vendor == "cpu":
            raise ValueError(f"This machine has no device {quoted(name)}. Name a card such as A100, or cpu.")
        chosen += [int(index)] if index else range(len(found))
    return parse_devices([found[number] for number in chosen]), warnings, chosen


def _environment_number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text in ("", "-1"):  # launchers write -1 for "not distributed"
        return None
    if not re.fullmatch("[0-9]{1,9}", text):
        raise ValueError(f"{variable} is {quoted(text)}; expected a whole number such as 0.")
    return int(text)


def _why_not_split(tensor: int, layers: Sequence[LayerGeometry]) -> str | None:
    for layer in dict.fromkeys(layer for layer in layers if layer.cached):
        if layer.query_heads % tensor:
            return f"it does not divide the model's {layer.query_heads} attention heads"
        if layer.kv_heads % tensor and tensor % layer.kv_heads:
            return f"the model's {layer.kv_heads} KV heads can be neither split nor replicated evenly"
    return None


def split(rig: Rig, layers: Sequence[LayerGeometry], splits_heads: bool) -> Rig:
    """Use every device: split heads as far as the engine and the model allow, then layers, and replicate the rest."""
    count = len(rig.devices)
    divisors, layouts = [size for size in range(count, 0, -1) if count % size == 0], []
    for tensor in (size for size in divisors if size == 1 or (splits_heads and not _why_not_split(size, layers))):
        pipeline = next(size for size in divisors if count // tensor % size == 0 and size <= len(layers))
        layouts.append((tensor, pipeline, count // tensor // pipeline))
    (tensor, pipeline, data), *others = layouts
    alternatives = tuple(other for other in others if other[-1] <= data)
    return replace(rig, tensor=tensor, pipeline=pipeline, data=data, alternatives=alternatives)
