"""Devices, and the lists of them that users type."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kvpack.planning.hardware.cards import find_apple_chip, find_card, nearest_cards
from kvpack.plumbing.text import quoted

MAX_DEVICES = 1024
MAX_NAME_LENGTH = 200

_NVIDIA_MINORS = {3: "057", 5: "023", 6: "012", 7: "025", 8: "0679", 9: "0", 10: "013", 11: "0", 12: "01"}
_CAPABILITY = re.compile(r"(?:sm|compute)[_ -]?([0-9]{1,2})\.?([0-9])[af]?|([0-9]{1,2})\.([0-9])")
_GFX = re.compile(r"(gfx(?:9|1[0-2])[0-9][0-9a-f])(?::[a-z]+[+-])*")
_COUNTED = (
    re.compile(r"(?P<count>[0-9]+)\s*[x\u00d7*]\s*(?P<name>.+)"),
    re.compile(r"(?P<name>.+?)\s*[x\u00d7*]\s*(?P<count>[0-9]+)"),
)
_CORRECTED = re.compile(r"T4G?|A(2|10G?|16|40)|L[0-9]+S?")
_LISTING = re.compile(r"gpu [0-9]+: (.*?)(?: \(uuid: .*\))?")  # a line of `nvidia-smi -L`


@dataclass(frozen=True)
class Device:
    name: str
    #: "sm_86", "gfx942", "cpu", or torch's name for another kind of device.
    architecture: str
    memory: int | None = None  # bytes
    #: It is on this machine, so what is installed here decides what runs on it.
    present: bool = False
    #: The vector kernels of a CPU that was only named. This machine's are found out.
    instruction_set: str | None = None

    @property
    def vendor(self) -> str:
        return {"sm_": "nvidia", "gfx": "amd"}.get(self.architecture[:3], self.architecture)

    @property
    def torch_type(self) -> str:
        return "cuda" if self.vendor in ("nvidia", "amd") else self.vendor

    @property
    def sm(self) -> int:
        """86 for sm_86, and 0 for devices of other makers: AMD's numbers mean something else."""
        return int(self.architecture[3:]) if self.vendor == "nvidia" else 0

    @property
    def capability(self) -> tuple[int, int] | None:
        return divmod(self.sm, 10) if self.sm else None

    @property
    def gfx(self) -> str | None:
        return self.architecture if self.vendor == "amd" else None

    @property
    def before_ampere(self) -> bool:
        return 0 < self.sm < 80

    @property
    def addressable(self) -> int:
        """What a program gets of the memory. The driver keeps some, and error correction a sixteenth of GDDR."""
        return int((self.memory or 0) * (0.92 if _CORRECTED.fullmatch(self.name) else 0.98))

    def __str__(self) -> str:
        return self.name if self.name == self.architecture else f"{self.name} ({self.architecture})"


CPU = Device("cpu", "cpu", present=True)


def parse_devices(devices: Any) -> list[Device]:
    """Read "2xV100,T4", or a list of such strings."""
    entries = devices if isinstance(devices, Iterable) and not isinstance(devices, str | bytes) else [devices]
    found: list[Device] = []
    for entry in entries:
        if isinstance(entry, Device):
            groups: Iterable[tuple[int, Device]] = [(1, entry)]
        else:
            groups = (_parse_group(part[0].strip()) for part in re.finditer(r"[^,;\s][^,;\n]*", str(entry)))
        for count, device in groups:
            if len(found) + count > MAX_DEVICES:
                raise ValueError(f"The device list is longer than the limit of {MAX_DEVICES} devices.")
            found += [device] * count
    if not found:
        raise ValueError("The device list is empty. Name devices as in '2xV100,T4', or leave it out to detect them.")
    return found


def _parse_group(text: str) -> tuple[int, Device]:
    spelling = text.lower() if len(text) <= MAX_NAME_LENGTH else ""
    if device := _parse_device(spelling):  # first, because "7900xtx" is not 7900 cards
        return 1, device
    counted = [match for pattern in _COUNTED if (match := pattern.fullmatch(spelling))]
    for match in counted:
        if device := _parse_device(match["name"]):
            if int(match["count"]) == 0:
                raise ValueError(f"The device count in {quoted(text)} must be at least 1.")
            return int(match["count"]), device
    nearest = nearest_cards(counted[0]["name"] if counted and spelling[0].isdigit() else spelling)
    raise ValueError(
        f"Unknown device {quoted(text)}. {'Did you mean ' + ' or '.join(nearest) + '? ' if nearest else ''}"
        "Give a card such as A100 or 'RTX 4090', an architecture such as sm_86 or gfx942, "
        "an Apple chip such as 'M3 Max', mps or cpu."
    )


def _parse_device(text: str) -> Device | None:
    if text == "cpu":
        return CPU
    if text in ("mps", "xpu"):
        return Device(text, text)
    if match := _CAPABILITY.fullmatch(text):
        major, minor = int(match[1] or match[3]), match[2] or match[4]
        return Device(f"sm_{major}{minor}", f"sm_{major}{minor}") if minor in _NVIDIA_MINORS.get(major, "") else None
    if match := _GFX.fullmatch(text):
        return Device(match[1], match[1])
    if chip := find_apple_chip(text):
        return Device(chip[0], "cpu", chip[1] and chip[1] * 2**30, instruction_set="neon")
    listed = _LISTING.fullmatch(text)
    card = find_card(listed[1] if listed else text)
    return Device(card[0], card[1], card[2] and card[2] * 2**30) if card else None


def describe_devices(devices: Iterable[Device | str]) -> str:
    names = [str(device) for device in devices]
    return ", ".join(
        name if names.count(name) == 1 else f"{names.count(name)}x {name}" for name in dict.fromkeys(names)
    )
