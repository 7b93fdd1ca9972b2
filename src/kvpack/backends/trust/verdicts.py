"""Checks the candidates for a kind of call, picks the fastest that passes, and remembers that on disk."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from kvpack.backends.faults import CudaFault, is_cuda_fault
from kvpack.backends.trust.checks import Bind, Check, Mismatch, seconds_per_call
from kvpack.backends.trust.trial import Subject
from kvpack.plumbing.files import atomic_path, cache_folder
from kvpack.plumbing.notices import logger, warn_once

RECORD_VERSION = 1
MAX_FAILURE_LENGTH = 400

#: What a verdict depends on besides its subject: the card, the driver, the compilers and the kernels' source.
Machine = Mapping[str, str | None]


@dataclass(frozen=True)
class Outcome:
    failure: str | None = None
    error: float | None = None  # the largest relative one
    seconds: float | None = None  # only if there were several candidates

    @property
    def is_sound(self) -> bool:
        """Whether it could have come from a check."""
        if self.failure is not None:
            return isinstance(self.failure, str)
        return isinstance(self.error, float) and isinstance(self.seconds, int | float | None)


def best(outcomes: Mapping[str, Outcome]) -> str | None:
    """None if every candidate failed."""
    passed = [name for name, outcome in outcomes.items() if outcome.failure is None]
    return min(passed, key=lambda name: outcomes[name].seconds or 0, default=None)


def trusted(subject: Subject, candidates: Mapping[str, Bind], device: torch.device, machine: Machine) -> str | None:
    """The candidate to use, by the record if there is a valid one. A warning names each that failed."""
    outcomes = read_record(subject, machine)
    if outcomes.keys() != candidates.keys():
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"The GPU kernels for {subject} are checked on first use, which cannot happen inside a CUDA graph. "
                "Run one such step before the capture."
            )
        logger.info("Compiling and checking the GPU kernels for %s. This happens once.", subject)
        faulted = {name: outcome for name, outcome in outcomes.items() if outcome.failure and name in candidates}
        outcomes = examine(subject, candidates, device, machine, faulted)
    chosen = best(outcomes)
    for name, outcome in outcomes.items():
        if outcome.failure is not None:
            warn_once(
                f"The {name} kernels failed their check for {subject}: {outcome.failure}. "
                f"Using {f'the {chosen} kernels' if chosen else 'the slow torch backend'} instead. "
                "`kvpack doctor` checks again, and writes a report."
            )
    return chosen


def examine(
    subject: Subject,
    candidates: Mapping[str, Bind],
    device: torch.device,
    machine: Machine | None,
    known: Mapping[str, Outcome] | None = None,
) -> dict[str, Outcome]:
    """Check all but the `known` ones and, given a `machine`, record the result. A fault is recorded, then raised."""
    outcomes = dict(known or {})
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # an earlier kernel's fault must not be blamed on ours
    # The caller may be loading a model, with a default device or autocast of its own.
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        check = Check(subject)
        for name, bind in candidates.items():
            if name in outcomes:
                continue
            try:
                error = check.error_of(bind, device)
                timed = len(candidates) > 1
                outcomes[name] = Outcome(None, error, seconds_per_call(bind, subject, device) if timed else None)
            except (torch.OutOfMemoryError, MemoryError):
                raise  # says nothing about the kernel
            except Exception as failure:  # compilers and drivers raise many kinds
                outcomes[name] = Outcome(_describe(failure))
                if is_cuda_fault(failure):
                    write_record(subject, machine, outcomes)
                    raise CudaFault(
                        f"The {name} kernels faulted on {device} while they were checked for {subject}: "
                        f"{outcomes[name].failure}. This process cannot use the card again. Start it anew: the fault "
                        "is on record, so those kernels will be left out."
                    ) from failure
    write_record(subject, machine, outcomes)
    return outcomes


def record_path(subject: Subject, machine: Machine) -> Path:
    """Cards and environments that share a home folder each have their own records."""
    key = json.dumps([str(subject), dict(machine)], sort_keys=True)
    return cache_folder() / "kernel-checks" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def read_record(subject: Subject, machine: Machine) -> dict[str, Outcome]:
    """Empty if there is none, or if it is damaged, of another version or about anything else."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        record = json.loads(record_path(subject, machine).read_text())
        if (record["version"], record["subject"], record["machine"]) == (RECORD_VERSION, str(subject), dict(machine)):
            outcomes = {name: Outcome(**fields) for name, fields in record["outcomes"].items()}
            if all(each.is_sound for each in outcomes.values()):
                return outcomes
    return {}


def write_record(subject: Subject, machine: Machine | None, outcomes: Mapping[str, Outcome]) -> None:
    if machine is None:
        return
    path = record_path(subject, machine)
    record = {"version": RECORD_VERSION, "subject": str(subject), "machine": dict(machine)}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as temporary:  # the ranks of an engine write the same record at once
            fields = {name: asdict(outcome) for name, outcome in outcomes.items()}
            temporary.write_text(json.dumps(record | {"outcomes": fields}, indent=1))
    except (OSError, ValueError):
        warn_once(f"Cannot write to '{path.parent}', so every start checks the GPU kernels. Set KVPACK_CACHE_DIR.")


def _describe(failure: Exception) -> str:
    words = " ".join(str(failure).split()).rstrip(".")
    return (words if isinstance(failure, Mismatch) else f"{type(failure).__name__}: {words}")[:MAX_FAILURE_LENGTH]
