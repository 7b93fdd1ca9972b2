"""The checks of `kvpack doctor`: every kernel that this machine would use for a format, against the torch reference."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from kvpack.backends.selection import Backend, Request, select_backend
from kvpack.backends.trust.trial import MIXES, PROMPT, Bind, Subject
from kvpack.backends.trust.verdicts import best, examine, forget, verdicts
from kvpack.methods import LayerFormat

HEAD_DIM, GROUP = 128, 4
#: A call's name -> its group, and its tokens for each sequence
CALLS = {"decode": (GROUP, range(1, 3)), "write": (0, PROMPT), "prompt": (GROUP, PROMPT)}


@dataclass(frozen=True)
class Finding:
    format: str
    call: str
    kernels: str
    status: str  # "used", "passed", "failed" or "not run"
    reason: str | None = None
    error: float | None = None
    ms: float | None = None


def start_anew(device: torch.device) -> dict[str, str | None]:
    """Drops every verdict on a GPU, also for shapes that are not checked here. Returns what verdicts depend on."""
    if _backend(LayerFormat.parse("pack4"), device)[0].name != "triton":
        return {}
    from kvpack.backends.triton.choosing import describe_card

    forget(describe_card(device))
    return {name: fact for name, fact in describe_card(device).items() if name not in ("card", "torch")}


def check_format(layer_format: LayerFormat, dtype: torch.dtype, device: torch.device) -> Iterator[Finding]:
    """Servers freeze their statistics, which takes other kernels than a single model's."""
    name, keys, values = layer_format.name, layer_format.keys, layer_format.values
    checked = LayerFormat(
        MIXES["keys"] if keys.needs_measuring or keys.head_bits else keys,
        MIXES["values"] if values.needs_measuring or values.head_bits else values,
    )
    backend, reasons = _backend(checked, device)
    if backend.name == "torch":
        yield Finding(name, "any", "torch", "not run", "; ".join(reasons) or "there are no kernels for this device")
        return
    for kind, (group, tokens) in CALLS.items():
        running = Subject(checked, HEAD_DIM, HEAD_DIM, dtype, group, tokens)
        served = {f"served {kind}": running._replace(statistics="frozen")} if checked.keys.statistics else {}
        for call, subject in (served | {kind: running}).items():
            if backend.name == "triton":
                from kvpack.backends.triton.choosing import candidates, describe_card, why_not_cuda

                outcomes = verdicts(subject, candidates(subject, device), device, describe_card(device))
                if call == "decode" and (reason := why_not_cuda(subject, device)):
                    yield Finding(name, call, "cuda", "not run", reason)
            else:
                outcomes = examine(subject, {backend.name: backend.bind}, device)
            for kernels, outcome in outcomes.items():
                status = "failed" if outcome.failure else "used" if kernels == best(outcomes) else "passed"
                ms = outcome.seconds and outcome.seconds * 1e3
                yield Finding(name, call, kernels, status, outcome.failure, outcome.error, ms)


def decoding_kernels(layer: LayerFormat, dtype: torch.dtype, device: torch.device) -> tuple[Subject, dict[str, Bind]]:
    """A server's decode step, and the kernels to time it on: on a GPU, all that have passed their check."""
    statistics: Literal["frozen", "running"] = "frozen" if layer.keys.statistics else "running"
    subject, backend = (
        Subject(layer, HEAD_DIM, HEAD_DIM, dtype, *CALLS["decode"], statistics),
        _backend(layer, device)[0],
    )
    if backend.name != "triton":
        return subject, {backend.name: backend.bind} if backend.device_type else {}
    from kvpack.backends.triton.choosing import candidates, describe_card

    outcomes = verdicts(subject, binds := candidates(subject, device), device, describe_card(device))
    return subject, {name: bind for name, bind in binds.items() if outcomes[name].failure is None}


def _backend(layer_format: LayerFormat, device: torch.device) -> tuple[Backend, list[str]]:
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else None
    interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    request = Request(layer_format, HEAD_DIM, HEAD_DIM, device.type, capability)
    return select_backend(request, "triton" if interpreted else "auto")
