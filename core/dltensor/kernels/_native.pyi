from typing import Any

HAS_AVX2: int

def cast(
    source_name: str, target_name: str, source: Any, target: Any, use_avx2: bool, /
) -> tuple[int, int]: ...
def clear(target: Any, /) -> None: ...
