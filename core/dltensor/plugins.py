"""What another package needs in order to add a format. These names are public.

The package names a `Format` in the entry-point group `dltensor.formats`. That row's `module` offers
`read(file: Input) -> Contents` and, if the row has `dtypes`, a class `Writer`.
"""

from dltensor.arrays.entry import Attribute, Entry
from dltensor.arrays.formulas import byte_swapped
from dltensor.arrays.stored import MemoryArray, StoredArray
from dltensor.arrays.views import Transposed
from dltensor.formats.base import Contents, ContiguousWriter, Input
from dltensor.formats.registry import Format
from dltensor.formats.signatures import matches
from dltensor.model.dtype import dtypes_named

__all__ = [
    "Attribute",
    "Contents",
    "ContiguousWriter",
    "Entry",
    "Format",
    "Input",
    "MemoryArray",
    "StoredArray",
    "Transposed",
    "byte_swapped",
    "dtypes_named",
    "matches",
]
