"""Every scheme, as one row, and the search of a file's tensors for them all."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from dltensor.arrays.entry import Entry
from dltensor.arrays.stored import Unreadable
from dltensor.encodings.base import AS_STORED, COMFY_SHAPE, PADDLE_BFLOAT16, Encoded, Hints
from dltensor.model.dtype import FLOAT32
from dltensor.model.errors import DamagedError, UnsupportedError

Screen: TypeAlias = Callable[[Mapping[str, Entry], Hints], bool]


class Scheme(NamedTuple):
    """What is known of a scheme without importing its module, `encodings/MODULE`.

    The module is imported only if the config's `quant_method` is one of `methods`, if a tensor's
    name ends in one of `suffixes`, or if `screen` says so. A screen runs on every file, and so must
    be cheap. A job that changes the parts of a scheme that `is_quantization` decodes them unasked.
    """

    name: str
    module: str
    methods: tuple[str, ...] = ()
    suffixes: tuple[str, ...] = ()
    screen: Screen = lambda _entries, _hints: False
    is_quantization: bool = True


def _has_graph(_: Mapping[str, Entry], hints: Hints) -> bool:
    return any(node.op_type != PADDLE_BFLOAT16 for node in hints.nodes)


def _is_paddle(_: Mapping[str, Entry], hints: Hints) -> bool:
    return any(node.op_type == PADDLE_BFLOAT16 for node in hints.nodes)


def _is_comfy(_: Mapping[str, Entry], hints: Hints) -> bool:
    return any(key.startswith(COMFY_SHAPE) for key in hints.metadata)


def _has_attributes(entries: Mapping[str, Entry], hints: Hints) -> bool:
    return any("@" in key for key in hints.metadata) or any(e.attributes for e in entries.values())


# Of two schemes that claim a tensor, the one that the config names has it, or else the earlier.
_ROWS = (
    Scheme("onnx", "onnx", screen=_has_graph),
    Scheme(
        "bitsandbytes", "bitsandbytes", ("bitsandbytes",), ("quant_map", "__nf4", "__fp4", "SCB")
    ),
    Scheme("mxfp4", "mxfp4", ("mxfp4",), ("_blocks",)),
    Scheme("awq", "awq", ("awq",), ("qweight",)),
    Scheme("gptq", "gptq", ("gptq",), ("qweight",)),
    Scheme("mlx", "mlx", ("mlx",), ("scales",)),
    Scheme("fp8", "fp8", ("fp8", "fbgemm_fp8"), ("_scale_inv", "weight_scale", "scale_weight")),
    Scheme(
        "compressed-tensors",
        "compressed_tensors",
        ("compressed-tensors",),
        ("weight_packed", "weight_scale"),
    ),
    Scheme("comfy", "comfy", screen=_is_comfy, is_quantization=False),
    Scheme("paddle", "paddle", screen=_is_paddle),
    Scheme("cf", "cf", screen=_has_attributes, is_quantization=False),
    Scheme("fields", "fields", screen=lambda _, hints: bool(hints.opaque), is_quantization=False),
)
SCHEMES = {row.name: row for row in _ROWS}


def may_be_parts(names: Iterable[str]) -> bool:
    """Return whether any name ends as the parts of some scheme do."""
    suffixes = tuple(suffix for row in _ROWS for suffix in row.suffixes)
    return any(name.endswith(suffixes) for name in names)


def may_need_config(entries: Mapping[str, Entry]) -> bool:
    """Return whether any tensor could hold codes, so that the config is worth a request."""
    return any(entry.dtype.bits <= 8 or entry.dtype.is_integer for entry in entries.values())


def find_encodings(entries: Mapping[str, Entry], hints: Hints) -> list[Encoded]:
    """Return the encodings among the entries.

    Raise `UnsupportedError` if the config names a method that is not known.
    """
    method, settings = _quantizer(hints)
    named = next((row for row in _ROWS if settings and method in row.methods), None)
    if settings and not named:
        known = ", ".join(row.name for row in _ROWS if row.methods)
        raise UnsupportedError(
            f'the config has the quant_method "{method[:80]}", and only {known} can be decoded'
        )
    # Searching one text is ten times as fast as asking each name.
    names = "\n".join(entries) + "\n"
    found, claimed = [], set[str]()
    for row in sorted(_ROWS, key=lambda row: row is not named):
        is_likely = row is named or any(f"{suffix}\n" in names for suffix in row.suffixes)
        if is_likely or row.screen(entries, hints):
            module = importlib.import_module(f"dltensor.encodings.{row.module}")
            own = module.find(entries, hints._replace(settings=settings if row is named else {}))
            found += [each for each in own if claimed.isdisjoint(each.parts)]
            claimed.update(part for each in found for part in each.parts)
    return [*found, *(_without_scales(named.name, entries, claimed) if named else ())]


def _without_scales(
    scheme: str, entries: Mapping[str, Entry], claimed: set[str]
) -> Iterator[Encoded]:
    """Yield the weights of a quantized model that are codes, and that no scheme has claimed."""
    for name, entry in entries.items():
        is_codes = entry.dtype.kind != "block" and (entry.dtype.is_integer or entry.dtype.bits <= 8)
        if is_codes and len(entry.shape) > 1 and name.endswith("weight") and name not in claimed:
            detail = f"cannot be decoded from {scheme}: its scales are missing; {AS_STORED}"
            values = Unreadable(FLOAT32, entry.shape, DamagedError(detail))
            yield Encoded(name, scheme, (name,), (Entry.dense(name, values),))


def _quantizer(hints: Hints) -> tuple[str, Mapping[str, Any]]:
    """Return the method that the config names, and its settings, which are empty if it has none."""
    config, text = hints.config, hints.config.get("text_config")
    if isinstance(mlx := config.get("quantization"), dict) and {"bits", "group_size"} <= set(mlx):
        return "mlx", mlx
    settings = config.get("quantization_config") or (
        text.get("quantization_config") if isinstance(text, dict) else None
    )
    if not settings:
        return str(hints.quantize_config.get("quant_method", "gptq")).lower(), hints.quantize_config
    if not isinstance(settings, dict):
        raise DamagedError("damaged: the config's quantization_config is not a JSON object")
    is_old_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    unnamed = "bitsandbytes" if is_old_bitsandbytes else ""
    return str(settings.get("quant_method") or unnamed).lower(), settings
