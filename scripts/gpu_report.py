"""Checks, tests and times the GPU kernels on this machine's first GPU, and keeps one report up to date meanwhile.

It runs from a checkout, builds nothing, and needs neither a network nor transformers. With TRITON_INTERPRET=1 it
rehearses on the CPU.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TITLE, REPORT_VERSION = "# kvpack GPU report", 1
TOTAL_SECONDS, LEAST_SECONDS, GRACE_SECONDS = 540, 60, 10
FORMATS = ["pack4", "mix4", "int8", "fp8_e4m3"]
MAX_WORKERS = 8
WORKER_BYTES = 2**31  # of the card's memory, mostly for a CUDA context
PACKAGES = ROOT / "build" / "gpu"
#: module -> package
NEEDED = {name: name for name in ("pytest", "numpy", "psutil", "rich", "safetensors", "packaging")}
NEEDED |= {"xdist": "pytest-xdist"}


class Job:
    """A Python program whose output can be read while it runs."""

    def __init__(self, title: str, arguments: list[str], folder: Path) -> None:
        self.title, self.verdict, self.seconds, self._start = title, "running", 0.0, time.monotonic()
        own = Path(tempfile.mkdtemp(dir=folder))
        self._log = own / "log"
        paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH"), str(PACKAGES)]))
        # Each has its own verdicts, which a doctor clears as it starts. Triton's compiled kernels are shared.
        settings = {"PYTHONPATH": paths, "KVPACK_CACHE_DIR": str(own), "COLUMNS": "120", "NO_COLOR": "1"}
        environment = os.environ | settings | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace").replace(str(ROOT), ".").replace(str(Path.home()), "~")

    def is_running(self) -> bool:
        if self.verdict == "running":
            self.seconds = time.monotonic() - self._start
            if (status := self._process.poll()) is not None:
                self.verdict = f"failed with status {status}" if status else "passed"
        return self.verdict == "running"

    def interrupt(self) -> None:
        """So that pytest still says what it found."""
        if self.is_running():
            self.verdict = "ran out of time"
            self._process.send_signal(signal.SIGINT)

    def kill_at(self, moment: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(moment - time.monotonic(), 0))
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def watch(jobs: list[Job], deadline: float, save: Callable[[], object]) -> None:
    """None of the jobs outlives the deadline."""
    try:
        while sum(job.is_running() for job in jobs) and time.monotonic() < deadline - GRACE_SECONDS:
            save()
            time.sleep(1)
    finally:
        for job in jobs:
            job.interrupt()
        last = time.monotonic() + GRACE_SECONDS
        for job in jobs:
            job.kill_at(last)
        save()


def stages(formats: list[str], device: str, free_bytes: int) -> list[tuple[float, dict[str, list[str]]]]:
    """Each has its share of the time left, and the programs that run side by side. The most useful come first."""
    doctor = ["-m", "kvpack", "doctor", "--device", device, "--kv-cache-dtype"]
    checks = {f"Checks of {name}": [*doctor, name, "--checks-only"] for name in formats}
    workers = min(min(len(os.sched_getaffinity(0)), free_bytes // WORKER_BYTES) - len(checks), MAX_WORKERS)
    tests = ["-m", "pytest", "tests/cuda_backend/test_sweep.py", "tests/triton_backend", "-m", "not slow"]
    tests += ["--ignore", "tests/triton_backend/test_compile.py", "-q", "-rfEs", "--tb=short", "--maxfail", "40"]
    tests += ["-n", str(workers), "--dist", "worksteal"] if workers > 1 and find_spec("xdist") else []
    return [(0.6, checks | {"Tests": tests}), (1, {f"Times of {formats[0]}, alone on the card": [*doctor, formats[0]]})]


def install_missing() -> None:
    """Into build/gpu. Without a network, whatever can run still does."""
    PACKAGES.mkdir(parents=True, exist_ok=True)
    sys.path.append(str(PACKAGES))
    if missing := [package for module, package in NEEDED.items() if find_spec(module) is None]:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--retries", "0", "--timeout", "5"]
        if subprocess.run([*pip, "--target", str(PACKAGES), *missing]).returncode:
            print(f"Cannot install {', '.join(missing)}. Going on without.", file=sys.stderr)
        invalidate_caches()


def describe_card() -> tuple[dict[str, str], int]:
    """Facts for the report, and the free memory. Raises ValueError if the kernels cannot run compiled here."""
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        raise ValueError(
            f"{sys.executable} lacks {' and '.join(missing)}. Name another, as in: make test-gpu PYTHON=..."
        )
    import torch
    import triton

    software = f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton.__version__}"
    facts = {"Software": software, "Commit": _commit()}
    if os.environ.get("TRITON_INTERPRET") == "1":
        return {"Card": "none. TRITON_INTERPRET is set, so this is a rehearsal on the CPU", **facts}, 0
    if not torch.cuda.is_available():
        raise ValueError(f"torch {torch.__version__} sees no GPU. To rehearse on the CPU, set TRITON_INTERPRET=1.")
    card = torch.cuda.get_device_properties(0)
    return {
        "Card": f"{card.name}, {card.total_memory / 2**30:.0f} GiB, {card.multi_processor_count} processors",
        "Architecture": card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}",
        "Runtime": f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}",
        **facts,
    }, torch.cuda.mem_get_info(0)[0]


def _commit() -> str:
    try:
        return subprocess.check_output(
            ["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def report(facts: dict[str, str], jobs: list[Job]) -> str:
    lines = [f"{TITLE}, version {REPORT_VERSION}", "", *(f"- {name}: {fact}" for name, fact in facts.items())]
    lines += [f"- {job.title}: {job.verdict} ({job.seconds:.0f} s)" for job in jobs]
    for job in jobs:
        lines += ["", f"## {job.title}", "", "````", job.output.strip(), "````"]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), help="default: gpu-report.md")
    parser.add_argument(
        "--seconds", type=float, default=TOTAL_SECONDS, help=f"the time limit (default: {TOTAL_SECONDS})"
    )
    parser.add_argument("--kv-cache-dtype", nargs="+", default=FORMATS, help="to check; the first is also timed")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    if args.seconds < LEAST_SECONDS:
        parser.error(f"--seconds must be at least {LEAST_SECONDS}, not {args.seconds:g}.")
    try:
        facts, free_bytes = describe_card()
        if args.output.exists() and not args.output.read_bytes().startswith(TITLE.encode()):
            raise ValueError(f"'{args.output}' is not a GPU report, so it is not replaced. Name another --output.")
        args.output.write_text(report(facts, []))
    except (ValueError, OSError) as error:
        parser.error(str(error))

    install_missing()
    jobs: list[Job] = []
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs stop too
    print(f"Writing {args.output} as results come, for at most {args.seconds:.0f} s.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder, suppress(KeyboardInterrupt):
        for share, programs in stages(args.kv_cache_dtype, "cuda" if "Architecture" in facts else "cpu", free_bytes):
            end = time.monotonic() + share * (deadline - time.monotonic())
            jobs.extend(Job(title, arguments, Path(folder)) for title, arguments in programs.items())
            watch(jobs, end, lambda: args.output.write_text(report(facts, jobs)))
    print(args.output.read_text())
    print(f"This report is in {args.output}. Please send it to us, whatever it says.", file=sys.stderr)
    return int(any(job.verdict != "passed" for job in jobs))


if __name__ == "__main__":
    sys.exit(main())
