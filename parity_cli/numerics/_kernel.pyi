from typing import Any

_Element = tuple[int, float, float, float] | None

def variants() -> tuple[str, ...]: ...
def scan(
    variant: int,
    count: int,
    baseline: Any,
    baseline_kind: int,
    baseline_table: bytes,
    candidate: Any,
    candidate_kind: int,
    candidate_table: bytes,
    atol: float,
    rtol: float,
    equal_nan: bool,
    /,
) -> tuple[
    tuple[int, int, int, int],
    tuple[float, float, float],
    tuple[float, float, float, float, float],
    tuple[float, float],
    tuple[_Element, _Element, _Element, _Element],
]: ...
def scan_files(
    variant: int,
    count: int,
    baseline: bytearray,
    baseline_kind: int,
    baseline_table: bytes,
    candidate: bytearray,
    candidate_kind: int,
    candidate_table: bytes,
    atol: float,
    rtol: float,
    equal_nan: bool,
    baseline_file: int,
    candidate_file: int,
    offsets: Any,
    /,
) -> bytes: ...
