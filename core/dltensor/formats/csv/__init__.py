"""CSV, TSV and numbers between blanks."""

import re

from dltensor.formats.base import Input
from dltensor.formats.text import lines


def recognizes(file: Input) -> bool:
    return bool(re.fullmatch(r"[-+.eE\s,;]*\d[-+.eE\s,;\d]*", lines.peek(file)))
