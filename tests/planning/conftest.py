import pytest

from kvpack.planning.engines.vllm import Vllm


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, request):
    """The launcher's variables and an installed vLLM must not change what these tests plan."""
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    if "fake_vllm" not in request.fixturenames:
        monkeypatch.setattr(Vllm, "missing_libraries", lambda self: set())
