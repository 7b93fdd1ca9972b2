import os
import tempfile

import pytest
import support.triton_mode  # noqa: F401  (must come before anything imports triton)
import torch

from kvpack.plumbing.files import cache_folder
from kvpack.plumbing.notices import warn_once


def pytest_configure(config):
    """Before collection, so that no fixture or child process finds the user's own cache folder."""
    folder = tempfile.TemporaryDirectory(prefix="kvpack-tests-")
    config.add_cleanup(folder.cleanup)
    if os.environ.get("KVPACK_TEST_LLAMA"):
        os.symlink(cache_folder() / "llama.cpp", os.path.join(folder.name, "llama.cpp"))
    os.environ["KVPACK_CACHE_DIR"] = folder.name
    os.environ.pop("COLUMNS", None)


@pytest.fixture(autouse=True)
def fresh_start():
    """No test depends on which others ran before it in its process."""
    torch.manual_seed(0)
    warn_once.cache_clear()
