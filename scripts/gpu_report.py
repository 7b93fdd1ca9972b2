"""Runs `kvpack doctor` and then the GPU kernels' tests on this machine's first GPU, and writes one report.

It runs from a checkout, and builds nothing. Only if small packages are missing does it need a network.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import time
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TITLE, REPORT_VERSION = "# kvpack GPU report", 1
TOTAL_SECONDS = 1200
LEAST_SECONDS = 120
GRACE_SECONDS = 10
MAX_WORKERS = 8
WORKER_BYTES = 2**30  # of the card's memory, mostly for a CUDA context
PACKAGES = ROOT / "build" / "gpu"
#: module -> package
NEEDED = {name: name for name in ("pytest", "numpy", "psutil", "rich", "safetensors", "packaging")}
NEEDED |= {"xdist": "pytest-xdist", "yaml": "pyyaml"}


class Outcome(NamedTuple):
    title: str
    verdict: str  # "passed", "failed" or "ran out of time"
    seconds: float
    output: str


def run(title: str, arguments: list[str], seconds: float) -> Outcome:
    """Out of time, the program is interrupted first, so that pytest still says what it found."""
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), str(PACKAGES), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "COLUMNS": "120", "NO_COLOR": "1"}
    print(f"{title}, for at most {seconds:.0f} s ...", file=sys.stderr)
    start, streams = time.monotonic(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True, **streams
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
            verdict = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            output, verdict = _stop(process), "ran out of time"
        except KeyboardInterrupt:
            _stop(process)
            raise
    return Outcome(
        title, verdict, time.monotonic() - start, output.replace(str(ROOT), ".").replace(str(Path.home()), "~")
    )


def _stop(process: subprocess.Popen) -> str:
    process.send_signal(signal.SIGINT)
    try:
        return process.communicate(timeout=GRACE_SECONDS)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return process.communicate()[0]


def pytest_arguments(free_bytes: int) -> list[str]:
    workers = max(min(len(os.sched_getaffinity(0)), free_bytes // WORKER_BYTES // 2, MAX_WORKERS), 1)
    parallel = ["-n", str(workers), "--dist", "worksteal"] if find_spec("xdist") else []
    selection = ["tests/cuda_backend/test_sweep.py", "tests/triton_backend", "-m", "not slow"]
    selection += ["--ignore", "tests/triton_backend/test_compile.py"]
    return ["-m", "pytest", *selection, *parallel, "-q", "-rfEs", "--tb=short", "--maxfail", "40"]


def install_missing() -> None:
    """Into build/gpu. Without a network, whatever can run still does."""
    PACKAGES.mkdir(parents=True, exist_ok=True)
    sys.path.append(str(PACKAGES))
    if missing := [package for module, package in NEEDED.items() if find_spec(module) is None]:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--retries", "0", "--target", str(PACKAGES)]
        if subprocess.run([*pip, *missing]).returncode:
            print(f"Cannot install {', '.join(missing)}. Going on without.", file=sys.stderr)
        invalidate_caches()


def describe_card() -> tuple[dict[str, str], int]:
    """Facts for the report, and the free memory. Raises ValueError if the kernels cannot run compiled here."""
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        raise ValueError(
            f"{sys.executable} lacks {' and '.join(missing)}. Name another, as in: make test-gpu PYTHON=..."
        )
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise ValueError("TRITON_INTERPRET is set, so nothing would run on the card. Unset it.")
    import torch
    import triton

    if not torch.cuda.is_available():
        raise ValueError(f"torch {torch.__version__} sees no GPU. Without one, `make test` interprets these kernels.")
    card = torch.cuda.get_device_properties(0)
    facts = {
        "Card": f"{card.name}, {card.total_memory / 2**30:.0f} GiB, {card.multi_processor_count} processors",
        "Architecture": card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}",
        "Runtime": f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}",
        "Software": f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton.__version__}",
        "Commit": _commit(),
    }
    return facts, torch.cuda.mem_get_info(0)[0]


def _commit() -> str:
    try:
        return subprocess.check_output(
            ["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def report(facts: dict[str, str], outcomes: list[Outcome]) -> str:
    lines = [
        f"{TITLE}, version {REPORT_VERSION}",
        "",
        *(f"- {name}: {fact}" for name, fact in facts.items()),
    ]
    for title, verdict, seconds, output in outcomes:
        lines += ["", f"## {title}: {verdict} ({seconds:.0f} s)", "", "````", output.strip(), "````"]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), help="default: gpu-report.md")
    parser.add_argument(
        "--seconds", type=float, default=TOTAL_SECONDS, help=f"the time limit (default: {TOTAL_SECONDS})"
    )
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
    outcomes: list[Outcome] = []
    parts = (
        ("Doctor", ["-m", "kvpack", "doctor", "--device", "cuda"], 0.6),
        ("Tests", pytest_arguments(free_bytes), 1),
    )
    for title, arguments, share in parts:
        outcomes.append(run(title, arguments, share * (deadline - time.monotonic())))
        args.output.write_text(report(facts, outcomes))
    print(report(facts, outcomes))
    print(f"This report is in {args.output}. Please send it to us, whatever it says.", file=sys.stderr)
    return int(any(outcome.verdict != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
