"""The tests in engine/ run real SGLang, and are collected only where it is installed: see `make test-sglang`."""

import os
import sys
from importlib import metadata
from pathlib import Path

STAND_IN = str(Path(__file__).parent / "stand_in")

if not any(metadata.distributions(name="sglang")):
    collect_ignore = ["engine"]
else:
    sys.path.insert(0, STAND_IN)
    from absent_libraries import Importer

    sys.meta_path.insert(0, Importer())
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [STAND_IN, os.environ.get("PYTHONPATH")])),
        SGLANG_USE_CPU_ENGINE="1",
        SGLANG_MAMBA_CONV_DTYPE="float32",  # as the rest of a twin is
        TORCHDYNAMO_DISABLE="1",  # some models would compile their norms first
        # Nothing looks for or listens on another address than the loopback. `support.sglang_server` adds a third.
        SGLANG_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
