from collections.abc import Callable

from torch import Tensor

from kvpack.backends.call import AttentionOptions, FrozenStatistics

# Family, kernel format, scale block, the bits of each head, width, pages, scale and exact rows.
_Pool = tuple[str, str, int, tuple[int, ...], int, Tensor, Tensor, Tensor | None]

def can_run(isa: str, /) -> bool: ...
def share_threads(gomp_parallel: int, /) -> None: ...
def view_tensors_with(exchange_api: object, to_dlpack: Callable[[Tensor], object], /) -> None: ...
def bind(
    isa: str,
    keys: _Pool,
    values: _Pool,
    sequences: int,
    table_width: int,
    block_table: Tensor,
    spans: Tensor,
    balance: Tensor | None,
    moment: Tensor | None,
    frozen: FrozenStatistics | None,
    encodes_when_full: bool,
    /,
) -> object: ...
def run(
    bound: object,
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    out: Tensor | None,
    lse: Tensor | None,
    options: AttentionOptions,
    ahead: bool,
    threads: int,
    /,
) -> None: ...
def run_latent(
    bound: object,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    options: AttentionOptions,
    ahead: bool,
    latent: bool,
    selected: Tensor | None,
    threads: int,
    /,
) -> None: ...
def unevenness(bound: object, slot: int, page: int, /) -> float: ...
def read_memory(isa: str, rows: Tensor, streams: int, threads: int, /) -> int: ...
def find_multiply(isa: str, bfloat16: bool, /) -> int: ...

# For each matrix, `matrices` has the addresses of its weights and of its bias (or 0), and its number of columns.
def multiply(kernel: int, threads: int, x: int, out: int, rows: int, depth: int, /, *matrices: int) -> None: ...
