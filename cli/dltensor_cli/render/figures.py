"""Numbers and small pictures, as the terminal shows them."""

import math
from collections.abc import Sequence

from dltensor.model.units import duration_text, rate_text
from dltensor_cli.terminal.screen import Screen

_LEVELS, _ASCII_LEVELS = " ▁▂▃▄▅▆▇█", " .:-=+*#@"
_EIGHTHS = " ▏▎▍▌▋▊▉"
# Below this, a rate says more about start-up than about the disk or the device.
_RATE_FROM_BYTES = 1 << 24


def number(value: float | None, digits: int = 3) -> str:
    """Format `value` to `digits` significant digits, or exactly if it is a short integer."""
    if value is None:
        return ""
    if isinstance(value, int) and abs(value) < 10 ** (digits + 4):
        return str(value)
    text = f"{value + 0.0:.{digits}g}"
    if math.isfinite(value) and 0 < abs(value) < 0.01:
        text = f"{value:.{digits - 1}e}"
    mantissa, _, exponent = text.partition("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}" if exponent else text


def pace(nbytes: int, elapsed_ns: int) -> str:
    """Return a phrase such as " in 2 s (1.5 GB/s)"."""
    rate = f" ({rate_text(nbytes / elapsed_ns * 1e9)})" if nbytes >= _RATE_FROM_BYTES else ""
    return f" in {duration_text(elapsed_ns)}{rate}"


def sparkline(screen: Screen, shares: Sequence[float]) -> str:
    """Return one character for each bin. Only an empty bin is blank."""
    levels = _LEVELS if screen.can_show(_LEVELS) else _ASCII_LEVELS
    top = max(shares, default=0)
    return "".join(levels[math.ceil(share / top * (len(levels) - 1))] for share in shares)


def bar(screen: Screen, length: float) -> str:
    """Return a bar of `length` cells, rounded up so that only zero is invisible."""
    if not screen.can_show(_EIGHTHS):
        return "#" * math.ceil(length)
    whole, eighths = divmod(math.ceil(length * 8), 8)
    return "█" * whole + _EIGHTHS[eighths].strip()
