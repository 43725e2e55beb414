"""Keeps a model's `config.json` true of the weights that a conversion writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from math import prod
from typing import Any, TypeAlias

from dltensor.arrays.entry import Entry
from dltensor.encodings.registry import SCHEMES, may_need_config
from dltensor.model.errors import UsageError
from dltensor.model.units import abbreviate
from dltensor.ops.convert.parts import Part

Config: TypeAlias = dict[str, Any]

# Files that repeat the config's settings of quantization, or stand in for them.
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
_QUANTIZATION_KEYS = ("quantization_config", "quantization", "compression_config")
_DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5 writes the first, and 4 the second
# Where each `quant_method` lists the modules that it leaves in float.
_FLOAT_MODULES = {
    "fp8": "modules_to_not_convert",
    "awq": "modules_to_not_convert",
    "mxfp4": "modules_to_not_convert",
    "compressed-tensors": "ignore",
    "bitsandbytes": "llm_int8_skip_modules",
}


class Weights:
    """What a config has to say of the tensors of one part."""

    def __init__(self, part: Part) -> None:
        plan = part.plan
        self._part, self._changes = part, plan.source.config_changes
        # Tensors that `save` takes from an open file have their history there.
        known = [*plan.source.encodings, *part.origin.encodings]
        quantized = [each for each in known if SCHEMES[each.scheme].is_quantization]
        names = {t.source.name: t.result.name for t in plan.tensors} if quantized else {}
        self._parts = {p for e in quantized if not e.is_decoded for p in e.parts if p in names}
        decoded = (result.name for e in quantized if e.is_decoded for result in e.results)
        self._decoded = sorted({names[name] for name in decoded if name in names})
        self.is_decoded = bool(self._decoded) and not self._parts
        self.is_quantized = bool(self._parts or plan.source.decode_error)

    def mended(self, config: Config, origin: Config | None) -> Config:
        """Return `config` made true. `origin` is the input's own, which may be the same one."""
        results = [tensor.result for tensor in self._part.plan.tensors]
        if origin is not None:
            config = {k: v for k, v in config.items() if k in origin or k not in _QUANTIZATION_KEYS}
            config |= quantization_in(origin)
        if self.is_decoded or (
            origin is None and not may_need_config({e.name: e for e in results})
        ):
            config = _unquantized(config)
        elif self._decoded:
            config = config | {k: self._exempting(v) for k, v in quantization_in(config).items()}
        dtype = _main_dtype(t.result for t in self._part.plan.tensors if self._is_plain(t.source))
        before = _main_dtype(filter(self._is_plain, self._part.origin.entries.values()))
        if origin is not None and dtype == before and not (self._decoded or self._is_cast):
            dtype = None if _dtype_in(config) == _dtype_in(origin) else _dtype_in(origin) or dtype
        if dtype:
            config = _with_dtype(config, dtype)
            if "model_type" in config and not _dtype_in(config):
                config |= {key: dtype for key in _DTYPE_KEYS if key in config} or {"dtype": dtype}
        return _changed(config, self._changes)

    @property
    def _is_cast(self) -> bool:
        return self._part.request.edits.dtype is not None

    def _is_plain(self, entry: Entry) -> bool:
        return entry.name not in self._parts

    def _exempting(self, settings: Any) -> Any:
        """Return the settings of quantization with the decoded modules listed as float."""
        if not isinstance(settings, dict):
            return settings
        modules = [name.removesuffix(".weight") for name in self._decoded]
        method = settings.get("quant_method")
        if method is None and "group_size" in settings:  # MLX
            return settings | dict.fromkeys(modules, False)
        if (key := _FLOAT_MODULES.get(str(method))) is None:
            raise UsageError(
                f"only some weights would be decoded ({abbreviate(self._decoded)}), and a config "
                f"for {method} cannot say so; add --decode, or --no-side-files"
            )
        if (listed := settings.get(key)) is None:  # a list replaces the default, which is the head
            listed = [] if any(p.startswith("lm_head.") for p in self._parts) else ["lm_head"]
        return settings | {key: list(dict.fromkeys([*listed, *modules]))}


def quantization_in(config: Mapping[str, Any]) -> Config:
    """Return the keys of a config that say how its weights are quantized."""
    return {key: config[key] for key in _QUANTIZATION_KEYS if key in config}


def _main_dtype(entries: Iterable[Entry]) -> str | None:
    """Return the dtype of most of the floats, unless it is too narrow to compute in."""
    counts = Counter[tuple[str, int]]()
    for entry in entries:
        if entry.dtype.kind == "float":
            counts[entry.dtype.name, entry.dtype.bits] += prod(entry.shape)
    return next((name for (name, bits), _ in counts.most_common(1) if bits >= 16), None)


def _dtype_in(config: Config) -> Any:
    return next(filter(None, map(config.get, _DTYPE_KEYS)), None)


def _is_inner(key: str, value: Any) -> bool:
    """Return whether this is the config of a model within the model, such as `text_config`."""
    is_named_so = key.endswith("_config") and key not in _QUANTIZATION_KEYS
    return isinstance(value, dict) and (is_named_so or "model_type" in value)


def _with_dtype(config: Config, dtype: str) -> Config:
    inner = {key: _with_dtype(v, dtype) for key, v in config.items() if _is_inner(key, v)}
    return config | inner | {key: dtype for key in _DTYPE_KEYS if isinstance(config.get(key), str)}


def _unquantized(config: Config) -> Config:
    return {
        key: _unquantized(value) if _is_inner(key, value) else value
        for key, value in config.items()
        if key not in _QUANTIZATION_KEYS
    }


def _changed(config: Config, changes: Mapping[str, Any]) -> Config:
    """Set keys, in a multimodal model's `text_config` too if it has them."""
    if not isinstance(text := config.get("text_config"), dict):
        return config | dict(changes)
    inner = {key: value for key, value in changes.items() if key in text}
    return config | dict(changes) | {"text_config": text | inner}
