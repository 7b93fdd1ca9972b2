import pytest
import support.triton_mode  # noqa: F401  (must come before anything imports triton)
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
