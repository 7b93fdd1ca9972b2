"""Which backend runs a layer. The planner, the caches and the vLLM plugin all ask `choose_backend`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from kvpack.methods import LayerFormat

if TYPE_CHECKING:
    from kvpack.backends.call import Kernels, PagedKV

MODEL_DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Request:
    format: LayerFormat
    key_dim: int
    value_dim: int
    device_type: str  # as torch spells it; ROCm devices are "cuda"
    compute_capability: tuple[int, int] | None = None  # of NVIDIA cards only
    gfx: str | None = None  # the architecture of an AMD card, such as "gfx942"
    #: The device is on this machine. What is installed here says nothing about one that was only named.
    present: bool = True


@dataclass(frozen=True)
class Backend:
    name: str
    module: str  # holds `bind(kv) -> Kernels`, and is imported on first use
    limits: Callable[[Request], list[str]]
    needs: tuple[str, ...] = ()
    #: The devices that its kernels are made for, "cpu" or "cuda". None for the fallback, which runs on any.
    device_type: str | None = None

    def why_not(self, request: Request) -> list[str]:
        """The reasons why this backend cannot serve the request on any machine; none if it can."""
        return request.format.why_not(request.key_dim, request.value_dim) + self.limits(request)

    def missing(self) -> list[str]:
        """What this installation lacks to run it."""
        absent = [f"{name} is not installed" for name in (self.module, *self.needs) if find_spec(name) is None]
        return absent or (_old_triton() if "triton" in self.needs else [])

    def bind(self, kv: PagedKV) -> Kernels:
        return import_module(self.module).bind(kv)


def _without_kernels(request: Request) -> list[str]:
    methods = (request.format.keys, request.format.values)
    return sorted({f"{method.name} has only a torch codec" for method in methods if method.kernel_format is None})


def _cpu_limits(request: Request) -> list[str]:
    wrong_device = [] if request.device_type == "cpu" else [f"it runs on a CPU, not on {request.device_type}"]
    return wrong_device + _without_kernels(request)


def _triton_limits(request: Request) -> list[str]:
    reasons = _without_kernels(request)
    interpreted = request.device_type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if request.device_type != "cuda" and not interpreted:
        reasons.append(f"it runs on NVIDIA and AMD GPUs, not on {request.device_type}")
    if request.compute_capability is not None and request.compute_capability < (7, 0):
        reasons.append("it needs sm_70 or newer, not sm_{}{}".format(*request.compute_capability))
    if request.gfx is not None and request.gfx.startswith("gfx90") and request.gfx not in ("gfx908", "gfx90a"):
        reasons.append(f"Triton cannot compile for {request.gfx}")
    return reasons


def _old_triton() -> list[str]:
    version = _triton_version()
    if version is None or tuple(map(int, version.split(".")[:2])) >= (3, 6):
        return []
    return [f"it needs triton 3.6 or newer, not {version}"]


@cache
def _triton_version() -> str | None:
    """Without importing it, which would fix whether it interprets. ROCm's and nightly builds have other names."""
    from importlib import metadata  # slow to import, and `kvpack plan` seldom needs it

    for name in ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


#: Fastest first.
BACKENDS = {
    "cpu": Backend("cpu", "kvpack.backends.cpu", _cpu_limits, needs=("kvpack._native",), device_type="cpu"),
    "triton": Backend("triton", "kvpack.backends.triton", _triton_limits, needs=("triton",), device_type="cuda"),
    "torch": Backend("torch", "kvpack.backends.reference", lambda request: []),
}


@dataclass(frozen=True)
class Choice:
    backend: Backend
    #: Why each other backend lost.
    rejected: dict[str, str]
    #: The backends that are made for these devices and rank higher, but cannot run here.
    passed_over: tuple[str, ...]

    @property
    def fused(self) -> bool:
        return self.backend.device_type is not None


def choose_backend(requests: Sequence[Request], ruled_out: Mapping[str, str] | None = None) -> Choice:
    """The fastest backend that runs a layer on every device, given one request for each. The last resort is torch.

    `ruled_out` maps the names of backends to a reason that only the caller knows, such as a library that another
    machine lacks.
    """
    device_type = "cpu" if all(request.device_type == "cpu" for request in requests) else "cuda"
    rejected, passed_over = {}, []
    winner = BACKENDS["torch"]
    for backend in BACKENDS.values():
        if backend.device_type != device_type:
            continue
        if not (obstacle := _obstacle(backend, requests, ruled_out or {})):
            winner = backend
            break
        rejected[backend.name] = obstacle
        passed_over.append(backend.name)
    for name, backend in BACKENDS.items():
        if name not in rejected and backend is not winner:
            rejected[name] = _limits(backend, requests) or f"it is slower than {winner.name}"
    return Choice(winner, rejected, tuple(passed_over))


def _limits(backend: Backend, requests: Sequence[Request]) -> str:
    return "; ".join(dict.fromkeys(reason for request in requests for reason in backend.why_not(request)))


def _obstacle(backend: Backend, requests: Sequence[Request], ruled_out: Mapping[str, str]) -> str:
    if reason := _limits(backend, requests) or ruled_out.get(backend.name):
        return reason
    return "; ".join(backend.missing()) if any(request.present for request in requests) else ""


def select_backend(request: Request, name: str = "auto") -> tuple[Backend, list[str]]:
    """The backend of that name, or the chosen one. If that is the torch fallback, also why the device's own lost."""
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"Unknown backend '{name}'. Available: {['auto', *BACKENDS]}")
    if reasons := request.format.why_not(request.key_dim, request.value_dim):
        raise ValueError("; ".join(reasons) + ".")
    cannot = f"backend cannot run {request.format.name} here"
    if name != "auto":
        if obstacle := _obstacle(BACKENDS[name], [request], {}):
            raise ValueError(f"The {name} {cannot}: {obstacle}. Use backend='auto' or 'torch'.")
        return BACKENDS[name], []
    choice = choose_backend([request])
    lost = () if choice.fused else choice.passed_over
    return choice.backend, [f"the {other} {cannot}: {choice.rejected[other]}" for other in lost]
