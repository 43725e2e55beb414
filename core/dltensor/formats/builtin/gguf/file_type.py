"""`general.file_type`, which names the dtype of most weights and so can be outdated by a cast."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from dltensor.arrays.entry import Entry

KEY = "general.file_type"

# llama.cpp's numbers for each dtype. Those after the first are other mixes of it.
_NUMBERS = {
    "float32": (0,),
    "float16": (1,),
    "q4_0": (2,),
    "q4_1": (3,),
    "q8_0": (7,),
    "q5_0": (8,),
    "q5_1": (9,),
    "q2_k": (10, 21),
    "q3_k": (11, 12, 13),
    "q4_k": (14, 15),
    "q5_k": (16, 17),
    "q6_k": (18,),
    "iq2_xxs": (19,),
    "iq2_xs": (20, 28),
    "iq3_xxs": (23,),
    "iq1_s": (24,),
    "iq4_nl": (25,),
    "iq3_s": (26, 22, 27),
    "iq2_s": (29,),
    "iq4_xs": (30,),
    "iq1_m": (31,),
    "bfloat16": (32,),
    "tq1_0": (36,),
    "tq2_0": (37,),
    "mxfp4": (38,),
    "nvfp4": (39,),
    "q1_0": (40,),
}


def current(declared: int | None, entries: Collection[Entry]) -> int | None:
    """The number to write, if there is one. Only the maker of a mix knows its number."""
    if declared is not None and all(entry.source_format == "gguf" for entry in entries):
        return declared
    weights = [entry for entry in entries if not entry.dtype.is_integer]
    sizes: Counter[str] = Counter()
    for entry in [entry for entry in weights if len(entry.shape) > 1] or weights:
        sizes[entry.dtype.name] += entry.info.size
    numbers = _NUMBERS.get(sizes.most_common(1)[0][0], ()) if sizes else ()
    return declared if declared in numbers else next(iter(numbers), None)
