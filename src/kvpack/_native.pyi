_Tensor = tuple[int, int, tuple[int, ...], tuple[int, ...]] | None  # address, type, shape and strides
# Format, width, address, blocks, block stride, head stride, address of the scales, exact rows and page bytes.
_Pool = tuple[int, int, int, int, int, int, int, _Tensor, int]

def can_run(isa: str, /) -> bool: ...
def share_threads(gomp_parallel: int, /) -> None: ...
def bind(
    isa: str,
    keys: _Pool,
    values: _Pool,
    kv_heads: int,
    sequences: int,
    table_width: int,
    block_table: int,
    spans: int,
    balance: int,
    moment: int,
    /,
) -> object: ...
def run(
    bound: object,
    q: _Tensor,
    k: _Tensor,
    v: _Tensor,
    out: _Tensor,
    lse: int,
    scale: float,
    softcap: float,
    window: int,
    chunk: int,
    sinks: int,
    ahead: bool,
    threads: int,
    /,
) -> None: ...
def read_memory(isa: str, data: int, parts: int, part_bytes: int, streams: int, threads: int, /) -> int: ...
def find_multiply(isa: str, bfloat16: bool, /) -> int: ...

# For each matrix, `matrices` has the addresses of its weights and of its bias (or 0), and its number of columns.
def multiply(kernel: int, threads: int, x: int, out: int, rows: int, depth: int, /, *matrices: int) -> None: ...
