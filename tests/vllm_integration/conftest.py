"""The tests in engine/ run real vLLM, and are collected only where it is installed: see `make test-vllm`."""

import os
import sys
from importlib import metadata
from pathlib import Path

STAND_IN = str(Path(__file__).parent / "stand_in")

if not any(metadata.distributions(name="vllm")):
    collect_ignore = ["engine"]
else:
    sys.path.insert(0, STAND_IN)
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [STAND_IN, os.environ.get("PYTHONPATH")])),
        # With no card visible, vLLM keeps Triton switched on although it has no driver.
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",
        # Nothing reports usage, and nothing looks for or listens on another address than the loopback.
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_LOOPBACK_IP="127.0.0.1",
        VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1",
        UCX_TLS="tcp",
        UCX_NET_DEVICES="lo",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
    )
