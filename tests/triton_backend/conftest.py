import pytest
from support.triton_mode import INSTALLED, INTERPRETED

collect_ignore_glob = [] if INSTALLED else ["test_*.py"]


@pytest.fixture(autouse=True)
def audited(monkeypatch):
    if INTERPRETED:
        from support.triton_audit import audit_launches

        monkeypatch.setenv("TRITON_INTERPRET", "1")
        audit_launches(monkeypatch)


@pytest.fixture(autouse=True)
def pinned(monkeypatch):
    """On a card, kernels that fail their check give way to the reference, which would then be compared with itself."""
    monkeypatch.setattr("kvpack.backends.triton.choosing.choice", lambda *arguments: "triton")
