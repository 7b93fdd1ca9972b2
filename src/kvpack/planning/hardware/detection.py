"""The devices of this machine, or of a loaded model, found without importing torch or starting CUDA."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvpack.planning.hardware.cards import find_card
from kvpack.planning.hardware.devices import CPU, Device
from kvpack.plumbing.text import one_line

AMD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
BOARD_NAME = Path("/proc/device-tree/model")
MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))

#: A device and its UUID in lower case.
Card = tuple[str, Device]


def detect_devices() -> tuple[list[Device], list[str]]:
    """The visible devices in order, and warnings about how they were found."""
    warnings: list[str] = []
    cards, slices = _nvidia_cards(warnings)
    cards = cards or _jetson()
    if len({device.architecture for _, device in cards}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        warnings.append(
            "The cards differ and are numbered here as nvidia-smi does. Set CUDA_DEVICE_ORDER=PCI_BUS_ID so that "
            "CUDA numbers them alike."
        )
    if cards:
        cards = _visible(cards, "CUDA_VISIBLE_DEVICES", slices)
    else:
        hip_variable = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
        cards = _visible(_visible(_amd_cards(), "ROCR_VISIBLE_DEVICES"), hip_variable)
    return [device for _, device in cards] or [CPU], warnings


def _visible(cards: list[Card], variable: str, slices: Sequence[Card] = ()) -> list[Card]:
    """CUDA's rule: indices or UUID prefixes in the order given, up to the first that names no card."""
    if variable not in os.environ:
        return cards
    chosen: list[Card] = []
    for entry in (entry.strip().lower() for entry in os.environ[variable].split(",")):
        if entry.startswith("mig-"):  # a process gets one slice, however many are listed
            return chosen or [card for card in slices if card[0].startswith(entry)][:1]
        by_uuid = entry.startswith("gpu-")
        named = [card for i, card in enumerate(cards) if entry == str(i) or (by_uuid and card[0].startswith(entry))]
        if len(named) != 1 or any(named[0] is card for card in chosen):
            break
        chosen += named
    return chosen


def _nvidia_cards(warnings: list[str]) -> tuple[list[Card], list[Card]]:
    """The cards, and all MIG slices. A card that is cut into slices has the size of its first, which CUDA takes."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return [], []
    import pynvml as nvml

    cards, slices = [], []
    try:
        nvml.nvmlInit()
        try:
            for handle in map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())):
                architecture = "sm_{}{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(handle))
                own = [_nvidia_card(nvml, part, architecture) for part in _mig_slices(nvml, handle)]
                uuid, device = _nvidia_card(nvml, handle, architecture)
                cards.append((uuid, own[0][1] if own else device))
                slices += own
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError as error:
        if not isinstance(error, nvml.NVMLError_LibraryNotFound):
            warnings.append(f"NVML did not list the NVIDIA cards ({one_line(error)}). Name them with --devices.")
        return [], []
    return cards, slices


def _mig_slices(nvml: Any, handle: Any) -> list[Any]:
    found = []
    with suppress(nvml.NVMLError):  # most cards have no MIG
        enabled = nvml.nvmlDeviceGetMigMode(handle)[0]
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle) if enabled else 0):
            with suppress(nvml.NVMLError):  # a place without a slice
                found.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))
    return found


def _nvidia_card(nvml: Any, handle: Any, architecture: str) -> Card:
    name = one_line(nvml.nvmlDeviceGetName(handle))
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
    except nvml.NVMLError_NotSupported:  # a Jetson or a GB10 shares the host's
        memory = host_memory()
    except nvml.NVMLError:
        memory = None
    return nvml.nvmlDeviceGetUUID(handle).lower(), Device(name, architecture, memory, present=True)


def _jetson() -> list[Card]:
    """Older Jetsons have no NVML."""
    with suppress(OSError):
        board = BOARD_NAME.read_text(errors="replace").lower()
        module = re.search("thor|orin|xavier|tx2|tx1|nano", board)
        if "nvidia" in board and module and (card := find_card(module[0])):
            return [("", Device(f"Jetson {card[0]}", card[1], host_memory(), present=True))]
    return []


def host_memory() -> int:
    """All of this machine's, or the limit of the container that this runs in."""
    import psutil

    sizes = [psutil.virtual_memory().total]
    for path in MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # "max" says that there is none
            sizes.append(int(path.read_text()))
    return min(sizes)


def has_amx() -> bool:
    try:
        return "amx_tile" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False


def _amd_cards() -> list[Card]:
    cards = []
    for node in sorted(AMD_TOPOLOGY.glob("[0-9]*"), key=lambda node: int(node.name)):
        properties = _properties(node / "properties")
        if version := properties.get("gfx_target_version"):  # 90402 is gfx942, and CPUs have 0
            name = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            memory = _properties(node / "mem_banks/0/properties").get("size_in_bytes")
            cards.append((f"gpu-{properties.get('unique_id', 0):016x}", Device(name, name, memory, present=True)))
    return cards


def _properties(path: Path) -> dict[str, int]:
    try:
        return {name: int(value) for name, value in re.findall(r"^(\w+) ([0-9]+)$", path.read_text(), re.MULTILINE)}
    except OSError:  # a container may not read the cards that it was not given
        return {}


def devices_of(model: Any) -> list[Device]:
    """Where a loaded model's weights are. Offloaded weights are on "meta", and run on one of the other devices."""
    places = dict.fromkeys(parameter.device for parameter in model.parameters())
    return [torch_device(place) for place in places if place.type != "meta"] or [CPU]


def torch_device(place: Any) -> Device:
    if place.type != "cuda":
        return CPU if place.type == "cpu" else Device(place.type, place.type, present=True)
    torch = sys.modules["torch"]  # whoever holds a torch.device has imported it
    card = torch.cuda.get_device_properties(place)
    architecture = card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    return Device(card.name, architecture, card.total_memory, present=True)
