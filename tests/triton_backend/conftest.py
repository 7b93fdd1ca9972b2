import pytest
from support.triton_mode import INSTALLED, INTERPRETED

collect_ignore_glob = [] if INSTALLED else ["test_*.py"]


@pytest.fixture(autouse=True)
def audited(monkeypatch):
    if INTERPRETED:
        from support.triton_audit import audit_launches

        monkeypatch.setenv("TRITON_INTERPRET", "1")
        audit_launches(monkeypatch)
