"""The checks of `kvpack doctor`: every kernel that this machine would use for a format, against the torch reference."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kvpack.backends.selection import Request, select_backend
from kvpack.backends.trust.trial import MIXES, PROMPT, Subject
from kvpack.backends.trust.verdicts import best, examine
from kvpack.methods import LayerFormat

HEAD_DIM, GROUP = 128, 4
#: A call's name -> its tokens for each sequence
CALLS = {"decode": 1, "prompt": PROMPT}


@dataclass(frozen=True)
class Finding:
    format: str
    call: str
    kernels: str
    status: str  # "used", "passed", "failed" or "not run"
    reason: str | None = None
    error: float | None = None
    ms: float | None = None


def describe_compilers(device: torch.device) -> dict[str, str | None]:
    if device.type != "cuda" or select_backend(_request(LayerFormat.parse("pack4"), device))[0].name != "triton":
        return {}
    from kvpack.backends.triton.choosing import describe_card

    return {name: fact for name, fact in describe_card(device).items() if name not in ("card", "torch")}


def check_format(layer_format: LayerFormat, dtype: torch.dtype, device: torch.device) -> Iterator[Finding]:
    """Whatever is on record for a GPU is replaced."""
    name, keys, values = layer_format.name, layer_format.keys, layer_format.values
    checked = LayerFormat(
        MIXES["keys"] if keys.needs_measuring or keys.head_bits else keys,
        MIXES["values"] if values.needs_measuring or values.head_bits else values,
    )
    backend, reasons = select_backend(_request(checked, device))
    if backend.name == "torch":
        yield Finding(name, "any", "torch", "not run", "; ".join(reasons) or "there are no kernels for this device")
        return
    for call, tokens in CALLS.items():
        subject = Subject(checked, HEAD_DIM, HEAD_DIM, dtype, GROUP, tokens)
        if backend.name == "triton":
            from kvpack.backends.triton.choosing import candidates, describe_card, why_not_cuda

            outcomes = examine(subject, candidates(subject, device), device, describe_card(device))
            if tokens != PROMPT and (reason := why_not_cuda(subject, device)):
                yield Finding(name, call, "cuda", "not run", reason)
        else:
            outcomes = examine(subject, {backend.name: backend.bind}, device, None)
        for kernels, outcome in outcomes.items():
            status = "failed" if outcome.failure else "used" if kernels == best(outcomes) else "passed"
            ms = outcome.seconds and outcome.seconds * 1e3
            yield Finding(name, call, kernels, status, outcome.failure, outcome.error, ms)


def _request(layer_format: LayerFormat, device: torch.device) -> Request:
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else None
    return Request(layer_format, HEAD_DIM, HEAD_DIM, device.type, capability)
