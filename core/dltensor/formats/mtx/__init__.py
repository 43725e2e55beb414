"""Matrix Market."""

from dltensor.formats.base import Input
from dltensor.formats.text import lines


def recognizes(file: Input) -> bool:
    return lines.peek(file).lstrip().lower().startswith("%%matrixmarket")
