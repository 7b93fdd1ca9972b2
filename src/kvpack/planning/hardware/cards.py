"""Graphics cards by the names that people type and that nvidia-smi and rocm-smi print."""

import re

#: Architecture -> "NAME GIB" for each card. A name with several sizes has its smallest common one.
_CARDS = {
    "sm_37": "K80 12",
    "sm_52": "M40 12, M60 8, GTX 980 4, GTX 980 Ti 6",
    "sm_53": "Nano 4, TX1 4",
    "sm_60": "P100 16, GP100 16",
    "sm_61": "P4 8, P40 24, P4000 8, P5000 16, P6000 24, GTX 1050 2, GTX 1050 Ti 4, GTX 1060 6, GTX 1070 8, "
    "GTX 1070 Ti 8, GTX 1080 8, GTX 1080 Ti 11, Titan X 12, Titan Xp 12",
    "sm_62": "TX2 8",
    "sm_70": "V100 16, V100S 32, GV100 32, Titan V 12",
    "sm_72": "AGX Xavier 32, Xavier 8, Xavier NX 8",
    "sm_75": "T4 16, T4G 16, T10 16, T400 2, T600 4, T1000 4, Titan RTX 24, GTX 1650 4, GTX 1650 Ti 4, "
    "GTX 1650 Super 4, GTX 1660 6, GTX 1660 Ti 6, GTX 1660 Super 6, RTX 2060 6, RTX 2060 Super 8, RTX 2070 8, "
    "RTX 2070 Super 8, RTX 2080 8, RTX 2080 Super 8, RTX 2080 Ti 11, Quadro RTX 4000 8, Quadro RTX 5000 16, "
    "Quadro RTX 6000 24, RTX 8000 48, CMP 30HX 6, CMP 40HX 8, CMP 50HX 10",
    "sm_80": "A100 40, A800 40, A30 24, CMP 170HX 8",
    "sm_86": "A2 16, A10 24, A10G 24, A16 16, A40 48, RTX A1000 8, RTX A2000 6, RTX A4000 16, RTX A4500 20, "
    "RTX A5000 24, RTX A5500 24, RTX A6000 48, RTX 2050 4, RTX 3050 8, RTX 3050 Ti 4, RTX 3060 12, RTX 3060 Ti 8, "
    "RTX 3070 8, RTX 3070 Ti 8, RTX 3080 10, RTX 3080 Ti 12, RTX 3090 24, RTX 3090 Ti 24, CMP 70HX 8, "
    "CMP 90HX 10",
    "sm_87": "AGX Orin 32, Orin 8, Orin NX 8, Orin Nano 8, Orin Nano Super 8",
    "sm_89": "L2 24, L4 24, L20 48, L40 48, L40S 48, RTX 4050 6, RTX 4060 8, RTX 4060 Ti 8, RTX 4070 12, "
    "RTX 4070 Super 12, RTX 4070 Ti 12, RTX 4070 Ti Super 16, RTX 4080 16, RTX 4080 Super 16, RTX 4090 24, "
    "RTX 4090 D 24, RTX 2000 Ada 16, RTX 4000 Ada 20, RTX 4500 Ada 24, RTX 5000 Ada 32, RTX 5880 Ada 48, "
    "RTX 6000 Ada 48",
    "sm_90": "H100 80, H100 NVL 94, H800 80, H20 96, H20 3e 141, H200 141, GH200 96",
    "sm_100": "B100 180, B200 180, GB200 186",
    "sm_103": "B300 270, GB300 279",
    "sm_110": "Thor 128, AGX Thor 128, T4000 64, T5000 128",
    "sm_120": "RTX 5050 8, RTX 5060 8, RTX 5060 Ti 8, RTX 5070 12, RTX 5070 Ti 16, RTX 5080 16, RTX 5090 32, "
    "RTX 5090 D 32, RTX PRO 2000 16, RTX PRO 4000 24, RTX PRO 4500 32, RTX PRO 5000 48, RTX PRO 6000 96",
    "sm_121": "GB10 128, DGX Spark 128",
    "gfx906": "MI50 16, MI60 32, VII 16",
    "gfx908": "MI100 32",
    "gfx90a": "MI210 64, MI250 64, MI250X 64",  # each of an MI250's two dies is a device
    "gfx942": "MI300 128, MI300A 128, MI300X 192, MI308X 192, MI325 256, MI325X 256",
    "gfx950": "MI350 288, MI350X 288, MI355 288, MI355X 288",
    "gfx1030": "RX 6800 16, RX 6800 XT 16, RX 6900 XT 16, RX 6950 XT 16, W6800 32",
    "gfx1031": "RX 6700 XT 12",
    "gfx1100": "RX 7900 16, RX 7900 GRE 16, RX 7900 XT 20, RX 7900 XTX 24, W7800 32, W7900 48",
    "gfx1101": "RX 7700 XT 12, RX 7800 XT 16",
    "gfx1102": "RX 7600 8, RX 7600 XT 16",
    "gfx1151": "8060S 96, Strix Halo 96",
    "gfx1200": "RX 9060 XT 8",
    "gfx1201": "RX 9070 16, RX 9070 XT 16, R9700 32",
}
#: The least memory in GiB that the plain chip, its Pro, its Max and its Ultra are sold with.
_APPLE_MEMORY = {1: (8, 16, 32, 64), 2: (8, 16, 32, 64), 3: (8, 18, 36, 96), 4: (16, 24, 36, None)}
_APPLE_GRADES = (None, "pro", "max", "ultra")
_APPLE_CHIP = re.compile(r"(?:(?:apple|macbook|air|pro|i?mac|mini|studio) )*m([1-9]) ?(pro|max|ultra)?")

#: As in "H100 MIG 3g.40gb".
_MIG_SLICE = re.compile(r"\b(?:mig )?(?:[1-7]c\.)?[1-7]g\.([0-9]{1,3})gb(?:[+ ](?:me|gfx)(?:\.all)?)?")
#: As in "GRID A100D-40C" and "A10-24Q": letters for the board, perhaps a MIG size, the GiB and the licence.
_VIRTUAL = re.compile(r"(?:grid )?(.+?)(?:(?<=[0-9])(?:dx|xm|[dxlp]))?(?: dc)?(?: [1-7])? ([0-9]{1,3})[abcq]")
_MEMORY = re.compile(r"(?<![a-z0-9])([0-9]{1,3}) ?(?:gib|gb|g)\b")
_NOISE = re.compile(
    r"nvidia|geforce|\b(?:tesla|amd|radeon|instinct|jetson|gpu|graphics|tensor|core|hgx|pcie|pci e|sxm[0-9]?|oam|"
    r"hbm[0-9]?e?|dgxs|fhhl|ls|vf|generation|gen|blackwell|server|workstation|edition|with|max q|design|sff|laptop|"
    r"mobile|founders|fe|ai|pg[0-9]+ [0-9]+|nvgpu|developer|dev ?kit|kit)\b"
)
_SERIES = re.compile(r"^(?:quadro(?!rtx[456]000)|rtx|gtx|rx|pro(?=[wr][0-9]))+")


def _key(name: str) -> str:
    letters = "".join(_NOISE.sub(" ", name).split())
    return _SERIES.sub("", re.sub(r"([0-9]{4})pro$", r"pro\1", letters))


_BY_KEY = {
    _key(name.lower()): (name, architecture, int(size))
    for architecture, cards in _CARDS.items()
    for name, _, size in (card.rpartition(" ") for card in cards.split(", "))
}


def _words(text: str) -> str:
    return re.sub(r"[-_\s()]+", " ", re.sub(r"\((?:tm|r)\)", "", text.lower())).strip()


def find_apple_chip(text: str) -> tuple[str, int | None] | None:
    """The chip's name, and its memory in GiB."""
    words = _words(text)
    if not (chip := _APPLE_CHIP.fullmatch(_MEMORY.sub("", words).strip())):
        return None
    stated, sizes = _MEMORY.search(words), _APPLE_MEMORY.get(int(chip[1]))
    size = int(stated[1]) if stated else sizes[_APPLE_GRADES.index(chip[2])] if sizes else None
    return f"Apple M{chip[1]} {(chip[2] or '').title()}".strip(), size or None


def find_card(text: str) -> tuple[str, str, int | None] | None:
    """The usual name of a card or of a part of one, its architecture and its memory in GiB."""
    words = _words(text)
    if mig := _MIG_SLICE.search(words):
        whole, kind, size = _MIG_SLICE.sub(" ", words), "MIG slice", int(mig[1])
    elif virtual := _VIRTUAL.fullmatch(words):
        # NVIDIA's names for virtual GPUs leave out the "Quadro" of the oldest RTX 6000.
        whole, kind, size = re.sub(r"^rtx6000$", "quadro rtx 6000", virtual[1]), "virtual GPU", int(virtual[2])
    else:
        return _whole_card(words)
    card = _whole_card(whole)
    return card and (f"{card[0]} {kind}", card[1], size or None)


def _whole_card(words: str) -> tuple[str, str, int | None] | None:
    stated = _MEMORY.search(words)
    key = _key(_MEMORY.sub(" ", words))
    card = _BY_KEY.get(key) or _BY_KEY.get(key.removesuffix("nvl"))
    if card is None:
        return None
    name, architecture, size = card
    if stated and name != "GH200":  # whose name states the memory of its CPU
        return name, architecture, int(stated[1]) or None
    if re.search("laptop|mobile", words):  # these have less than their namesakes
        return name, architecture, None
    return name, architecture, size


def nearest_cards(text: str) -> list[str]:
    from difflib import get_close_matches

    typed = _key(text.lower())
    namesakes = [key for key in _BY_KEY if len(typed) > 3 and typed in key]
    nearest = namesakes[:6] or get_close_matches(typed, _BY_KEY, n=3, cutoff=0.6)
    return [_BY_KEY[key][0] for key in nearest]
