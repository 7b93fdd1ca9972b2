"""These need the llama.cpp that `make test-llama` installs, and only that target runs them."""

import os
from functools import cache

import pytest
from support.gguf_twins import write_twin

collect_ignore_glob = [] if os.environ.get("KVPACK_TEST_LLAMA") else ["test_*.py"]


@pytest.fixture(scope="session")
def twin(tmp_path_factory):
    @cache
    def path_of(family, **options):
        return write_twin(tmp_path_factory.mktemp("twins") / f"{family}.gguf", family, **options)

    return path_of
