import pytest
from support.endpoint import saved_model, serving


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


@pytest.fixture(
    scope="module",
    params=["--max-num-seqs=4", "--no-continuous-batching", pytest.param("--compile", marks=pytest.mark.slow)],
)
def server(folder, request):
    """A lossless cache in a small pool."""
    with serving(folder, "--kv-cache-dtype", "float32", "--max-total-tokens", 640, request.param) as server:
        yield server
