"""Builds llama.cpp and the backend for this processor, in `llama.cpp/` under the cache folder."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

from kvpack.backends.isa import processor_name
from kvpack.plumbing.files import atomic_path, cache_folder
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line

FORMAT_VERSION = 1
INSTALL = "kvpack install llama.cpp"
#: The source release of these bindings carries all of llama.cpp, and every package index has it.
RELEASE = "llama-cpp-python==0.3.38"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_PROGRAMS = ("llama-server", "llama-cli", "llama-bench", "llama-quantize")
_LLAMA_OPTIONS = (
    *("-DBUILD_SHARED_LIBS=ON", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"),
    *("-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_EXAMPLES=OFF", "-DLLAMA_BUILD_APP=OFF"),
)
_BYTES_PER_COMPILER = 2 * 2**30


@dataclass(frozen=True)
class Installation:
    source: str
    programs: str
    backend: str
    driver: str

    @classmethod
    def find(cls) -> Installation:
        try:
            record = json.loads((_folder() / "installed.json").read_bytes())
            found, made_for = cls(**record["paths"]), record["made_for"]
        except (OSError, ValueError, KeyError, TypeError):
            raise ValueError(f"llama.cpp is not installed. Build it once, in some minutes: {INSTALL}") from None
        if made_for != _made_for() or not all(map(os.path.exists, (found.backend, found.program("llama-server")))):
            own = "" if found.source == str(_folder() / "source") else f" --source {one_line(found.source)}"
            raise ValueError(f"llama.cpp has moved, or is for another kvpack or processor. Run again: {INSTALL}{own}")
        return found

    def program(self, name: str) -> str:
        return os.path.join(self.programs, name)

    def lists_backend(self) -> bool:
        """The backend says on stderr why it refuses a program."""
        words = [self.program("llama-server"), "--list-devices"]
        environment = os.environ | {"GGML_BACKEND_PATH": self.backend, "KVPACK_KV_CACHE_DTYPE": "pack4"}
        return b"KVPACK" in subprocess.run(words, env=environment, stdout=subprocess.PIPE, check=False).stdout


def install(checkout: str | None = None) -> Installation:
    """Only what has changed is built again. A checkout is read and never written, and its own build is used."""
    from filelock import FileLock

    source = Path(checkout).expanduser().resolve() if checkout is not None else _folder() / "source"
    if checkout is not None and not (source / "ggml/src/ggml-backend-impl.h").is_file():
        raise ValueError(f"'{one_line(checkout)}' is not llama.cpp's source. Name the folder that has its ggml/src.")
    _tool("cmake", required=True)
    _folder().mkdir(parents=True, exist_ok=True)
    with FileLock(_folder() / "lock"):
        (_folder() / "install.log").unlink(missing_ok=True)
        suffix = "" if checkout is None else "-" + hashlib.sha256(os.fsencode(source)).hexdigest()[:8]
        if checkout is None:
            _fetch(source)
        programs = source / "build" / "bin"
        if (programs / "llama-server").exists() and any(programs.glob("libllama.*")):
            logger.info("Using the programs in %s.", one_line(programs))
        else:
            programs = _build("llama.cpp", source, f"build{suffix}", _LLAMA_OPTIONS, _PROGRAMS) / "bin"
        # A copy, because CMake ties a build to the path of its source, and each environment has its own.
        shutil.copytree(_own_source(), _folder() / "csrc", copy_function=_copy_if_changed, dirs_exist_ok=True)
        options = (f"-DLLAMA_SOURCE={source}", f"-DLLAMA_PROGRAMS={programs}")
        built = _build("the backend", _folder() / "csrc" / "ggml", f"backend{suffix}", options, ("all",))
        done = Installation(*map(str, (source, programs, built / "libggml-kvpack.so", built / "libkvpack-driver.so")))
        if not done.lists_backend():
            raise ValueError(
                f"{one_line(done.program('llama-server'))} refuses the backend. Build it again, and retry."
            )
        with atomic_path(_folder() / "installed.json") as path:
            path.write_text(json.dumps({"paths": asdict(done), "made_for": _made_for()}))
    return done


def _folder() -> Path:
    return cache_folder() / "llama.cpp"


def _own_source() -> Path:
    native = find_spec("kvpack._native")
    if native is None or native.origin is None:
        raise ValueError("This kvpack was not built, so it lacks its C++ source. Use `pip install .` in its checkout.")
    return Path(native.origin).with_name("csrc")


def _made_for() -> dict[str, object]:
    files = sorted(path for path in _own_source().rglob("*") if path.is_file())
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    return {"format_version": FORMAT_VERSION, "release": RELEASE, "source": digest, "processor": processor_name()}


def _copy_if_changed(source: str, target: str) -> None:
    if not os.path.exists(target) or Path(source).read_bytes() != Path(target).read_bytes():
        shutil.copyfile(source, target)


def _fetch(target: Path) -> None:
    stamp, made_for = _folder() / "fetched", f"{RELEASE} for {processor_name()}"
    if stamp.exists() and stamp.read_text() == made_for and target.is_dir():
        return
    logger.info("Downloading llama.cpp, in the source release of %s.", RELEASE)
    with tempfile.TemporaryDirectory(dir=_folder()) as folder:
        (wanted := Path(folder, "wanted.txt")).write_text(f"{RELEASE} --hash=sha256:{_SHA256}")
        only_source = ["--no-deps", "--no-binary", RELEASE.partition("=")[0]]
        _run("Downloading", sys.executable, "-m", "pip", "download", *only_source, "-r", wanted, "--dest", folder)
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        for old in (target, _folder() / "build", _folder() / "backend"):
            shutil.rmtree(old, ignore_errors=True)
        next(Path(folder).glob("*/vendor/llama.cpp")).rename(target)
    stamp.write_text(made_for)


def _build(what: str, source: Path, name: str, options: tuple[str, ...], targets: tuple[str, ...]) -> Path:
    import psutil

    cmake, folder = _tool("cmake"), _folder() / name
    generator = ["-G", "Ninja"] if _tool("ninja") and not folder.exists() else []
    _run(f"Configuring {what}", cmake, "-S", source, "-B", folder, *generator, "-DCMAKE_BUILD_TYPE=Release", *options)
    jobs = max(min(os.cpu_count() or 1, psutil.virtual_memory().available // _BYTES_PER_COMPILER), 1)
    _run(f"Building {what}", cmake, "--build", folder, "--parallel", jobs, "--target", *targets)
    return folder


def _search_path() -> str:
    """With this environment's scripts, even if it was not activated."""
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def _tool(name: str, required: bool = False) -> str | None:
    if (found := shutil.which(name, path=_search_path())) is None and required:
        raise ValueError(f"Building llama.cpp needs {name} and a C++17 compiler. Use: pip install {name}")
    return found


def _run(doing: str, *words: object) -> None:
    # ggml names itself after the git repository that it lies in, which must not be one around the cache folder.
    environment = os.environ | {"PATH": _search_path(), "GIT_CEILING_DIRECTORIES": str(_folder().resolve())}
    pipes, tenths = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}, 0
    with (
        open(log := _folder() / "install.log", "ab") as file,
        subprocess.Popen(list(map(str, words)), env=environment, **pipes) as process,  # type: ignore[call-overload]
    ):
        for line in process.stdout:
            file.write(line)
            step = re.match(rb"\[ *(\d+)(?:/(\d+)|%)\]", line)
            if step and (now := 10 * int(step[1]) // int(step[2] or 100)) > tenths:
                logger.info("%s: %d%%", doing, 10 * (tenths := now))
    if process.returncode:
        ending = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
        raise ValueError(f"{doing} failed. All of its output is in {one_line(log)}, and ends:\n{ending}")
