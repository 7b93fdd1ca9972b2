"""GGUF files that are little more than a header, written without llama.cpp's own library."""

import struct

SMALL = {
    "block_count": 6,
    "context_length": 32768,
    "embedding_length": 512,
    "attention.head_count": 8,
    "attention.head_count_kv": 2,
}
_KINDS = {bool: (7, "?"), int: (4, "I"), float: (6, "f"), str: (8, None)}


def _encoded(value):
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        return struct.pack("<IQ", _KINDS[type(value[0])][0], len(value)) + b"".join(map(_encoded, value))
    return struct.pack(f"<{_KINDS[type(value)][1]}", value)


def gguf_bytes(family="llama", keys=(), tensors=("token_embd.weight",), general=()):
    """Each tensor has 1,024 weights in q4_0, which are 576 bytes. A key with the value None is left out."""
    values = {"general.architecture": family, "tokenizer.ggml.tokens": ["a", "\u00e9"], **dict(general)}
    values |= {f"{family}.{key}": value for key, value in (SMALL | dict(keys)).items() if value is not None}
    data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(values))
    for key, value in values.items():
        data += _encoded(key) + _encoded(9 if isinstance(value, list) else _KINDS[type(value)][0]) + _encoded(value)
    for index, name in enumerate(tensors):
        data += _encoded(name) + struct.pack("<IQQIQ", 2, 32, 32, 2, 576 * index)
    return data + bytes(-len(data) % 32 + 576 * len(tensors))


def write_gguf(path, *args, **kwargs):
    path.write_bytes(gguf_bytes(*args, **kwargs))
    return path
