from torch import Size, Tensor

_Description = tuple[int, int, Size, tuple[int, ...]] | None

def read_memory(isa: str, parts: Tensor, streams: int, threads: int) -> int: ...

class Pool:
    def __init__(self, format: int, width: int, pages: Tensor, scale: Tensor, exact: _Description) -> None: ...

class Cache:
    def __init__(
        self,
        isa: str,
        keys: Pool,
        values: Pool,
        block_table: Tensor,
        spans: Tensor,
        balance: Tensor | None,
        moment: Tensor | None,
    ) -> None: ...
    def run(
        self,
        q: _Description,
        k: _Description,
        v: _Description,
        out: _Description,
        lse: int,
        scale: float,
        softcap: float,
        window: int,
        chunk: int,
        sinks: int,
        ahead: bool,
        threads: int,
    ) -> None: ...
