"""The devices of this machine, or of a loaded model, found without importing torch or starting CUDA."""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from kvpack.planning.cards import find_card
from kvpack.planning.devices import CPU, Device
from kvpack.planning.section import as_number
from kvpack.text import one_line

AMD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
NVIDIA_SMI_SECONDS = 20


def detect_devices() -> tuple[list[Device], list[str]]:
    """The visible devices in order, and warnings about how they were found."""
    warnings: list[str] = []
    cards = _nvidia_cards(warnings)
    if len({device.architecture for _, device in cards}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        warnings.append(
            "The cards differ and are numbered here as nvidia-smi does. Set CUDA_DEVICE_ORDER=PCI_BUS_ID so that "
            "CUDA numbers them alike."
        )
    if cards:
        cards = _visible(cards, "CUDA_VISIBLE_DEVICES")
    else:
        hip_variable = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
        cards = _visible(_visible(_amd_cards(), "ROCR_VISIBLE_DEVICES"), hip_variable)
    return [device for _, device in cards] or [CPU], warnings


def _visible(cards: list[tuple[str, Device]], variable: str) -> list[tuple[str, Device]]:
    """CUDA's rule: indices or UUID prefixes in the order given, up to the first that names no card."""
    if variable not in os.environ:
        return cards
    chosen: list[tuple[str, Device]] = []
    for entry in (entry.strip().lower() for entry in os.environ[variable].split(",")):
        if entry.startswith("mig-") and len({device.architecture for _, device in cards}) == 1:
            return [(entry, Device(f"{cards[0][1].name} slice", cards[0][1].architecture, present=True))]
        by_uuid = entry.startswith("gpu-")
        named = [card for i, card in enumerate(cards) if entry == str(i) or (by_uuid and card[0].startswith(entry))]
        if len(named) != 1 or any(named[0] is card for card in chosen):
            break
        chosen += named
    return chosen


def _nvidia_cards(warnings: list[str]) -> list[tuple[str, Device]]:
    program = shutil.which("nvidia-smi")
    if program is None or os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return []
    import subprocess

    # Drivers before 510 do not know compute_cap.
    for fields in ("uuid,name,memory.total,compute_cap", "uuid,name,memory.total"):
        command = [program, f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
        try:
            answer = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=NVIDIA_SMI_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired):
            break
        rows = [[cell.strip() for cell in line.split(",")] for line in answer.stdout.splitlines() if line.strip()]
        cards = [card for row in rows if (card := _nvidia_card(row))]
        if answer.returncode == 0 and len(cards) == len(rows):
            return cards
    warnings.append("nvidia-smi did not list the cards, so none is counted. Name them with --devices.")
    return []


def _nvidia_card(row: list[str]) -> tuple[str, Device] | None:
    if len(row) < 3:
        return None
    known = find_card(row[1]) or ("", "", None)
    stated = re.fullmatch(r"([0-9]{1,2})\.([0-9])", row[-1]) if len(row) > 3 else None
    architecture = f"sm_{stated[1]}{stated[2]}" if stated else known[1]
    mebibytes = as_number(row[2].removesuffix("MiB"), default=1024 * (known[2] or 0))  # "[N/A]" with unified memory
    device = Device(one_line(row[1]), architecture, int(mebibytes * 2**20) or None, present=True)
    return (row[0].lower(), device) if architecture else None


def _amd_cards() -> list[tuple[str, Device]]:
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
