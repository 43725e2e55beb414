"""Sizes and counts as people write them. MB is 10^6 and MiB is 2^20, both ways."""

from __future__ import annotations

import math
import re

from dltensor.model.errors import UsageError

_BINARY_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def parse_size(text: str) -> int:
    """Parse `4096`, `4KiB` or `1.5 GB`, in any case. A bare `K`, `M` or `G` is binary."""
    found = re.fullmatch(
        r"([0-9]{1,20})(?:\.([0-9]{1,9}))? ?(?:([kmgt])(i?b|i?)|b?)", text.strip().lower()
    )
    if not found:
        raise UsageError(f'"{text}" is not a size; write it like 4096, 64KiB or 1.5GB')
    whole, decimals, prefix, ending = found.groups("")
    unit = (1000 if ending == "b" else 1024) ** ("kmgt".index(prefix) + 1 if prefix else 0)
    return int(int(whole + decimals) * unit // 10 ** len(decimals))


def size_text(nbytes: float) -> str:
    """Format a size to three significant digits in binary units: `86.6 MiB`."""
    power = 0
    while nbytes >= 1000 and power < len(_BINARY_UNITS) - 1:
        nbytes, power = nbytes / 1024, power + 1
    return f"{figure(nbytes)} {_BINARY_UNITS[power]}"


def figure(value: float) -> str:
    """Format a number to three significant digits, or as a whole number where that has more."""
    if 0 < value < 1e-4:
        return f"{value:.{2 - math.floor(math.log10(value))}f}".rstrip("0")
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def pluralize(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def abbreviate(words: list[str], most: int = 3) -> str:
    """Join the first `most` words of a list, and say how many follow."""
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def duration_text(nanoseconds: float) -> str:
    for unit, scale in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if nanoseconds >= scale * 0.9995:
            return f"{figure(nanoseconds / scale)} {unit}"
    return f"{figure(nanoseconds)} ns"


def rate_text(bytes_per_second: float) -> str:
    if bytes_per_second < 1e8:
        return f"{figure(bytes_per_second / 1e6)} MB/s"
    return f"{figure(bytes_per_second / 1e9)} GB/s"
