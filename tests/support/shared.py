from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"


def shared_path(name):
    """A file of the reference data that lies beside the checkout. Skips the test where there is none."""
    path = SHARED / name
    if not path.exists():
        pytest.skip(f"the reference data {name} is not beside this checkout", allow_module_level=True)
    return path
