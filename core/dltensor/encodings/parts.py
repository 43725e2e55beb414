"""What the schemes of quantization share: finding a weight's parts, and checking their shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.arrays.formulas import reinterpreted
from dltensor.arrays.sparse import dense_array
from dltensor.arrays.stored import Unreadable
from dltensor.arrays.views import Transposed, reshaped
from dltensor.encodings.base import AS_STORED, Encoded, Hints
from dltensor.model.box import tile_counts, whole
from dltensor.model.dtype import DTYPES, FLOAT32, UINT8, DType, dtypes_named
from dltensor.model.errors import DamagedError, DltError, UnsupportedError
from dltensor.model.info import Shape, shape_text

FLOATS = frozenset(dtype for dtype in DTYPES.values() if dtype.kind == "float")
FLOAT8 = frozenset(dtype for dtype in FLOATS if dtype.bits == 8)
WORDS, INDEXES = dtypes_named("int32 uint32"), dtypes_named("int32 int64")
E2M1, E8M0 = DTYPES["float4_e2m1fn"], DTYPES["float8_e8m0fnu"]

# These scale a module's activations, and mean nothing once its weight is a float again.
_OF_ACTIVATIONS = (
    *("input_scale", "input_global_scale", "input_zero_point", "activation_scale", "scale_input"),
    "comfy_quant",
)
# These models have Conv1D layers, whose weights a quantizer transposes to be those of a Linear.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_LAYERS = ("c_attn.", "q_attn.", "c_proj.", "c_fc.")


def prefixes(entries: Iterable[str], *suffixes: str) -> Iterator[str]:
    """Yield once what comes before a suffix in each name that ends in one."""
    names = (name for name in entries if name.endswith(suffixes))
    found = (name.removesuffix(s) for name in names for s in suffixes if name.endswith(s))
    yield from dict.fromkeys(found)


class Weight:
    """The stored parts of one weight, each named `prefix` and one of the `suffixes`.

    `shape` is what a listing shows if decoding fails. A scheme corrects it as soon as it knows.
    """

    def __init__(
        self,
        entries: Mapping[str, Entry],
        prefix: str,
        suffixes: Iterable[str],
        own: str = "weight",
    ) -> None:
        self._entries, self.prefix, self.name = entries, prefix, prefix + own
        self.parts = {s: entries[prefix + s] for s in suffixes if prefix + s in entries}
        self.shape: Shape = next(iter(self.parts.values())).shape

    def part(
        self, suffix: str, dtypes: Iterable[DType], *shapes: Shape, rank: int | None = None
    ) -> Array:
        """Return a part. Raise unless it is there, of one of the dtypes, and of a given shape."""
        name = self.prefix + suffix
        if (entry := self.parts.get(suffix)) is None:
            raise DamagedError(f'its part "{name}" is missing')
        if entry.dtype not in dtypes:
            raise UnsupportedError(f'its part "{name}" is {entry.dtype}, which is no known layout')
        if (shapes and entry.shape not in shapes) or len(entry.shape) < (rank or 0):
            wanted = " or ".join(dict.fromkeys(map(shape_text, shapes))) or f"rank {rank}"
            raise DamagedError(
                f'its part "{name}" has the shape {shape_text(entry.shape)}, and not {wanted}'
            )
        return dense_array(entry)

    def matrix(self, suffix: str, dtypes: Iterable[DType]) -> Array:
        found = self.part(suffix, dtypes, rank=2)
        return self.part(suffix, dtypes, found.shape[-2:])

    def scales(self, suffix: str, block: Shape) -> Array:
        """Return a number for each `block` of the weight. Bytes are powers of two, as in MX."""
        counts = tile_counts(self.shape, tuple(max(side, 1) for side in block))
        # One number may have any rank, and one for each row may lack its last axis.
        short = [counts[:n] for n in range(len(counts)) if set(counts[n:]) == {1}]
        found = reshaped(self.part(suffix, FLOATS | {UINT8}, counts, *short), counts)
        return reinterpreted(found, E8M0) if found.dtype == UINT8 else found

    def plain_block(self, suffix: str) -> Shape | None:
        """Return the block that a scale's own shape settles: the whole weight, or one row."""
        stored = self.part(suffix, FLOATS | {UINT8}).shape
        counts = (*stored, *[1] * len(self.shape))[: len(self.shape)]
        if counts[-1] > 1 or any(n not in (1, d) for n, d in zip(counts, self.shape, strict=True)):
            return None
        return tuple(dim if n == 1 else 1 for n, dim in zip(counts, self.shape, strict=True))

    def prefetch(self, *suffixes: str) -> None:
        """Start fetching small parts, so that a remote model's need few requests in all."""
        for entry in filter(None, map(self.parts.get, suffixes)):
            entry.data.prefetch(whole(entry.data.shape))

    def encoded(self, scheme: str, decode: Callable[[Weight], Array]) -> Encoded:
        """Return the encoding. What `decode` raises is kept until the values are wanted."""
        try:
            values = decode(self)
        except DltError as error:
            error.detail = f"cannot be decoded from {scheme}: {error.detail}; {AS_STORED}"
            values = Unreadable(FLOAT32, self.shape, error)
        unused = tuple(n for s in _OF_ACTIVATIONS if (n := self.prefix + s) in self._entries)
        parts = tuple(entry.name for entry in self.parts.values())
        return Encoded(self.name, scheme, parts, (Entry.dense(self.name, values),), unused)

    def as_in_model(self, values: Array, hints: Hints) -> Array:
        """Return a Linear's weight, transposed if the unquantized layer is GPT-2's Conv1D."""
        if not self.prefix.endswith(_CONV1D_LAYERS):
            return values
        if "model_type" not in hints.config:
            raise needs_config("whether this layer is a Conv1D, whose weight is transposed")
        return Transposed(values) if is_conv1d(self.name, hints.config) else values


def is_conv1d(weight: str, config: Mapping[str, Any]) -> bool:
    is_named_so = weight.removesuffix("weight").endswith(_CONV1D_LAYERS)
    return is_named_so and config.get("model_type") in _CONV1D_MODELS


def needs_config(what: str) -> DltError:
    return UnsupportedError(f"only the config.json of its model says {what}")


def setting(settings: Mapping[str, Any], key: str, *known: Any) -> Any:
    """Return a setting, which must be one of the `known` values. The first is the default."""
    value = settings.get(key)
    value = known[0] if value is None else value.lower() if isinstance(value, str) else value
    if value not in known:
        raise UnsupportedError(f"the config's {key} is {str(value)[:40]}, which is not known")
    return known[known.index(value)]


def sizes(settings: Mapping[str, Any], key: str, count: int = 1) -> Shape:
    """Return a setting that is `count` positive integers."""
    value: Any = settings.get(key)
    found = tuple(value) if isinstance(value, list) else (value,)
    if len(found) != count or not all(type(n) is int and 0 < n < 1 << 48 for n in found):
        raise DamagedError(f"the config's {key} is {str(value)[:40]}, which is no size")
    return found


def trailing(shape: Shape, block: Shape) -> Shape:
    """Return a block of the last axes as one of the whole rank, for a stack of experts."""
    return (*[1] * (len(shape) - len(block)), *block)
