"""Checks the candidates for a kind of call, picks the fastest that passes, and remembers that on disk.

Only what says something about the kernels is remembered: a pass, a wrong result, a fault, or the death of the process.
Any other failure may be a full disk or a missing compiler, so the next start tries again.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock

from kvpack.backends.faults import CudaFault, is_cuda_fault
from kvpack.backends.trust.checks import Check, Mismatch
from kvpack.backends.trust.timing import seconds_per_call
from kvpack.backends.trust.trial import Bind, Subject, empty_cache, rehearse
from kvpack.plumbing.files import atomic_path, cache_folder
from kvpack.plumbing.notices import logger, warn_once

RECORD_VERSION = 2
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


Outcomes = dict[str, Outcome]


def best(outcomes: Outcomes) -> str | None:
    """None if every candidate failed."""
    passed = [name for name, outcome in outcomes.items() if outcome.failure is None]
    return min(passed, key=lambda name: outcomes[name].seconds or 0, default=None)


def trusted(subject: Subject, candidates: Mapping[str, Bind], device: torch.device, machine: Machine) -> str | None:
    """The candidate to use. A warning names each that failed."""
    outcomes = verdicts(subject, candidates, device, machine)
    chosen = best(outcomes)
    for name, outcome in outcomes.items():
        if outcome.failure is not None:
            warn_once(
                f"The {name} kernels failed their check for {subject}: {outcome.failure}. "
                f"Using {f'the {chosen} kernels' if chosen else 'the slow torch backend'} instead. "
                "`kvpack doctor` clears this card's verdicts, checks again and writes a report."
            )
    return chosen


def verdicts(subject: Subject, candidates: Mapping[str, Bind], device: torch.device, machine: Machine) -> Outcomes:
    """From the record if there is a valid one."""
    path = record_path(subject, machine)
    with ExitStack() as held:
        # The ranks of an engine take turns, so that none mistakes another's check for one that died.
        with suppress(OSError, NotImplementedError):  # nothing can be recorded there either
            held.enter_context(FileLock(path.with_suffix(".lock")))
        outcomes = read_record(subject, machine)
        if not candidates.keys() <= outcomes.keys():
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    f"The GPU kernels for {subject} are checked on first use, which cannot happen inside a CUDA graph. "
                    "Run one such step before the capture."
                )
            logger.info("Compiling and checking the GPU kernels for %s. This happens once.", subject)
            failed = {name: outcome for name, outcome in outcomes.items() if outcome.failure}
            outcomes = examine(subject, candidates, device, failed, partial(write_record, subject, machine))
    return {name: outcomes[name] for name in candidates}


def examine(
    subject: Subject,
    candidates: Mapping[str, Bind],
    device: torch.device,
    known: Outcomes | None = None,
    record: Callable[[Outcomes], None] = lambda outcomes: None,
) -> Outcomes:
    """Check all but the `known` ones. A fault is recorded, then raised."""
    outcomes, lasting = dict(known or {}), dict(known or {})
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # an earlier kernel's fault must not be blamed on ours
    # The caller may be loading a model, with a default device or autocast of its own.
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        checks = [Check(subject, served) for served in (False, True)]
        for name, bind in candidates.items():
            if name in outcomes:
                continue
            try:
                rehearse(bind, empty_cache(subject, 1, 1, device), subject)  # a process may be killed as it compiles
                record(lasting | {name: Outcome("the process died while it ran them")})  # as ROCm's faults make it
                error = max(check.error_of(bind, device) for check in checks)
                outcomes[name] = Outcome(None, error)  # stands if only the timing fails
                seconds = seconds_per_call(bind, subject, device) if len(candidates) > 1 else None
                outcomes[name] = lasting[name] = Outcome(None, error, seconds)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Mismatch as mismatch:
                outcomes[name] = lasting[name] = Outcome(str(mismatch))
            except Exception as failure:  # compilers and drivers raise many kinds
                words = " ".join(f"{type(failure).__name__}: {failure}".split())[:MAX_FAILURE_LENGTH].rstrip(".")
                outcomes.setdefault(name, Outcome(words))
                if is_cuda_fault(failure):
                    lasting[name] = Outcome(words)
                    raise CudaFault(
                        f"The {name} kernels faulted on {device} while they were checked for {subject}: {words}. This "
                        "process cannot use the card again. Start it anew: the fault is on record, so those kernels "
                        "will be left out."
                    ) from failure
            finally:
                record(lasting)
    return outcomes


def forget(machine: Machine) -> None:
    shutil.rmtree(_folder_of(machine), ignore_errors=True)


def record_path(subject: Subject, machine: Machine) -> Path:
    return _folder_of(machine) / f"{_digest(str(subject))}.json"


def read_record(subject: Subject, machine: Machine) -> Outcomes:
    """Empty if there is none, or if it is damaged, of another version or about anything else."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        record = json.loads(record_path(subject, machine).read_text())
        if (record["version"], record["subject"], record["machine"]) == (RECORD_VERSION, str(subject), dict(machine)):
            outcomes = {name: Outcome(**fields) for name, fields in record["outcomes"].items()}
            if all(each.is_sound for each in outcomes.values()):
                return outcomes
    return {}


def write_record(subject: Subject, machine: Machine, outcomes: Outcomes) -> None:
    path, fields = record_path(subject, machine), {name: asdict(outcome) for name, outcome in outcomes.items()}
    record = {"version": RECORD_VERSION, "subject": str(subject), "machine": dict(machine), "outcomes": fields}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as temporary:
            temporary.write_text(json.dumps(record, indent=1))
    except (OSError, ValueError):
        warn_once(f"Cannot write to '{path.parent}', so every start checks the GPU kernels. Set KVPACK_CACHE_DIR.")


def _folder_of(machine: Machine) -> Path:
    """Cards and environments that share a home folder each have their own records."""
    return cache_folder() / "kernel-checks" / _digest(json.dumps(dict(machine), sort_keys=True))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
